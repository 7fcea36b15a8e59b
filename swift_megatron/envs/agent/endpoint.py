"""The HTTP server that agents talk to. It listens on loopback, and a key says which episode is calling."""

import contextlib
import json
import logging
import os
import resource
import secrets
import urllib.request
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from swift_megatron.envs.agent.protocol import ApiError, chunks, read_request
from swift_megatron.envs.agent.recorder import Recorder

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
MAX_BODY_BYTES = 16 * 2**20
_OPEN_FILES = 65_536


class Endpoint:
    def __init__(self, model: str) -> None:
        self.base_url = ""
        self._model = model
        self._episodes: dict[str, Recorder] = {}
        self._warned: set[str] = set()
        application = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
        application.router.add_post("/v1/chat/completions", self._chat)
        application.router.add_get("/v1/models", self._models)
        self._runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    async def open(self) -> None:
        await self._runner.setup()
        # All of a rollout's agents connect at once.
        await web.TCPSite(self._runner, HOST, 0, backlog=4096).start()
        self.base_url = f"http://{HOST}:{self._runner.addresses[0][1]}/v1"
        _bypass_proxies()
        _allow_open_files()

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextlib.asynccontextmanager
    async def serving(self, recorder: Recorder) -> AsyncIterator[str]:
        """A key that is valid inside the block."""
        key = f"sk-{secrets.token_urlsafe(32)}"
        self._episodes[key] = recorder
        try:
            yield key
        finally:
            del self._episodes[key]
            await recorder.end()

    async def _chat(self, request: web.Request) -> web.Response:
        recorder = self._episode(request)
        chat, overridden = read_request(await request.read())
        self._warn(overridden)
        completion = await recorder.answer(chat)
        if not chat.stream:
            return web.json_response(completion)
        events = [*map(json.dumps, chunks(completion, bool(chat.stream_options.include_usage))), "[DONE]"]
        return web.Response(text="".join(f"data: {each}\n\n" for each in events), content_type="text/event-stream")

    async def _models(self, request: web.Request) -> web.Response:
        self._episode(request)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "swift_megatron"}
        return web.json_response({"object": "list", "data": [model]})

    def _episode(self, request: web.Request) -> Recorder:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or key not in self._episodes:
            message = "The key is wrong, or its episode has ended. Use the api_key that the agent was called with."
            raise ApiError(message, status=401, code="invalid_api_key")
        return self._episodes[key]

    def _warn(self, overridden: list[str]) -> None:
        new = [name for name in overridden if name not in self._warned]
        self._warned.update(new)
        if "strict" in new:
            new.remove("strict")
            logger.warning(
                "The agent sends strict tools, but sampling is not constrained: arguments may break a schema."
            )
        if new:
            logger.warning(
                "The agent sends %s. The run's own sampling flags apply instead, because training depends on them.",
                ", ".join(new),
            )


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as refusal:
        error = refusal
    except web.HTTPRequestEntityTooLarge:
        error = ApiError(f"The body is over {MAX_BODY_BYTES // 2**20} MiB.", status=413, code="request_too_large")
    except web.HTTPException as refusal:
        served = "POST /v1/chat/completions and GET /v1/models"
        error = ApiError(f"{request.method} {request.path}: {refusal.reason}. Use {served}.", status=refusal.status)
    except Exception as fault:
        error = ApiError(f"The turn could not be sampled: {type(fault).__name__}: {fault}", status=500)
    # Asking again would give the same error.
    return web.json_response(error.body(), status=error.status, headers={"x-should-retry": "false"})


def _bypass_proxies() -> None:
    """HTTP clients send even a loopback address to a proxy, unless these variables name it."""
    if not urllib.request.getproxies_environment().keys() - {"no"}:
        return
    either = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    for name in ("no_proxy", "NO_PROXY"):
        hosts = [host.strip() for host in (os.environ.get(name) or either).split(",") if host.strip()]
        os.environ[name] = ",".join(hosts if HOST in hosts or hosts == ["*"] else [*hosts, HOST])


def _allow_open_files() -> None:
    """An async agent holds five descriptors, so 200 episodes would use up the usual limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, hard) if hard > 0 else _OPEN_FILES, hard))
