"""A session on an OpenEnv server, over its WebSocket `/ws`.

The protocol is three messages, while OpenEnv's own client would bring Gradio and some 70 other packages.
"""

import asyncio
import contextlib
import functools
import json
import logging
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from typing import Any

import aiohttp

from swift_megatron.utils.background import in_background

logger = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 100 * 2**20
_CLOSE_SECONDS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_HUNG_UP, _MOST_HANG_UPS = "hung up", 8
_starting = threading.Lock()


class OpenEnvError(Exception):
    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class OpenEnvWrapper:
    """Its methods block, as those of ms-swift's class do. A lost connection is final, as the state goes with it."""

    def __init__(self, env_config: Mapping[str, Any]) -> None:
        self.base_url: str = env_config.get("base_url") or "http://localhost:8000"
        self.reset_kwargs = env_config.get("reset_kwargs") or {}
        self._connection: _Connection | None = None
        self._running: Future[Any] | None = None

    def reset(self) -> tuple[Any, Any]:
        """(observation, metadata). Waits for its turn while the server is full."""
        result = self._wait(self._reset())
        return result.get("observation", {}), result.get("metadata")

    def step(self, action_dict: Mapping[str, Any]) -> tuple[Any, float, bool, Any]:
        """(observation, reward, done, metadata). An action that fails the server's schema is the model's mistake."""
        if self._connection is None:
            raise OpenEnvError("step needs a session, which reset opens")
        try:
            result = self._wait(self._connection.ask("step", action_dict))
        except OpenEnvError as error:
            if error.code != "VALIDATION_ERROR":
                raise
            return {"error": str(error)}, 0.0, False, {"invalid_action": True}
        reward, done = float(result.get("reward") or 0.0), bool(result.get("done"))
        return result.get("observation", {}), reward, done, result.get("metadata")

    def close(self) -> None:
        """Also ends a call that another thread is still waiting for."""
        if self._running:
            self._running.cancel()
        self._wait(self._disconnect())

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        with _starting:
            loop = _loop()
        self._running = asyncio.run_coroutine_threadsafe(work, loop)
        return self._running.result()

    async def _reset(self) -> dict[str, Any]:
        pause, hang_ups = _FIRST_PAUSE, 0
        while True:
            if self._connection is None:
                self._connection = _Connection(self.base_url)
                await self._connection.open()
            try:
                return await self._connection.ask("reset", self.reset_kwargs)
            except OpenEnvError as error:
                # A full server hangs up at once, and its reason can be lost with the connection.
                hang_ups = hang_ups + 1 if error.code == _HUNG_UP else 0
                if error.code not in ("CAPACITY_REACHED", _HUNG_UP) or hang_ups > _MOST_HANG_UPS:
                    raise
            await self._disconnect()
            _warn_of_waiting(self.base_url)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await asyncio.shield(connection.close())


class _Connection:
    def __init__(self, base_url: str) -> None:
        self._base_url = base_url if "://" in base_url else f"http://{base_url}"
        self._client = aiohttp.ClientSession()
        self._replies: asyncio.Queue[str | None] = asyncio.Queue()
        self._reader: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            url = f"{self._base_url.rstrip('/')}/ws"
            self._socket = await self._client.ws_connect(url, max_msg_size=_MAX_MESSAGE_BYTES)
        except aiohttp.ClientError as error:
            raise OpenEnvError(
                f"no OpenEnv server answers at {self._base_url} ({error}). Start it, or correct env_config's base_url"
            ) from None
        # Only a socket that is being read answers the server's pings, and a turn may take minutes.
        self._reader = asyncio.create_task(self._read())

    async def ask(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        await self._send({"type": kind, "data": data})
        if (text := await self._replies.get()) is None:
            self._replies.put_nowait(None)
            raise OpenEnvError(f"the OpenEnv server at {self._base_url} closed the connection", _HUNG_UP)
        reply = json.loads(text)
        result = reply.get("data", {})
        if reply.get("type") != "error":
            return result
        if result.get("code") == "VALIDATION_ERROR":
            faults = (
                f"{'.'.join(map(str, each.get('loc', ())))}: {each.get('msg')}" for each in result.get("errors", ())
            )
            raise OpenEnvError(f"Invalid {'action' if kind == 'step' else kind}. {'; '.join(faults)}", result["code"])
        raise OpenEnvError(f"the OpenEnv server at {self._base_url} said: {result.get('message')}", result.get("code"))

    async def close(self) -> None:
        try:
            if self._reader:
                await self._send({"type": "close"})
                # The server hangs up once it has closed the environment and freed its place.
                await asyncio.wait([self._reader], timeout=_CLOSE_SECONDS)
                self._reader.cancel()
        finally:
            await self._client.close()

    async def _send(self, message: Mapping[str, Any]) -> None:
        # A server that has hung up may have said why first.
        with contextlib.suppress(ConnectionError):
            await self._socket.send_json(message)

    async def _read(self) -> None:
        try:
            async for message in self._socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    self._replies.put_nowait(message.data)
        finally:
            self._replies.put_nowait(None)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """Not the episodes' loop, on which a subclass's hook may be blocking for this one."""
    loop = asyncio.new_event_loop()
    in_background(loop.run_forever)
    return loop


@functools.cache
def _warn_of_waiting(base_url: str) -> None:
    logger.warning(
        "The OpenEnv server at %s is full, so episodes wait for a place, for up to --tool_timeout. Raise its "
        "max_concurrent_envs, or set --max_concurrent_episodes.",
        base_url,
    )
