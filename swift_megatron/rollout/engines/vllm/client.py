"""HTTP calls to one `vllm serve`, with time-outs and bounded retries."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import Any

import aiohttp

from swift_megatron.errors import RunError
from swift_megatron.rollout.engines.vllm.together import wait_for

RETRY_PAUSES = (1.0, 4.0)
POLL_PAUSE = 0.5
# Overload, or a gateway that lost the server. vLLM's own 500 means that the engine failed, which a retry cannot mend.
PASSING_STATUSES = (429, 502, 503, 504)
QUOTED_CHARACTERS = 500


class _PassingError(RunError):
    """A failure that may be gone on the next attempt."""


class NotFound(RunError):
    """The server lacks the route."""


@dataclass(frozen=True)
class Client:
    """Every call goes through `_send`. The methods that are not async wait for it on a thread of their own."""

    url: str
    timeout: float
    timeout_flag: str = "--vllm_server_timeout"

    def wait_until_up(self, deadline: float) -> bool:
        """Whether /health answered before `time.monotonic()` reached the deadline."""
        while (left := deadline - time.monotonic()) > 0:
            try:
                wait_for(self._send("GET", "/health", None, left))
            except RunError:
                time.sleep(min(POLL_PAUSE, left))
            else:
                return True
        return False

    def get(self, path: str) -> Any:
        return wait_for(self.call("GET", path))

    def post(self, path: str, body: Any = None) -> Any:
        """A call that is safe to repeat."""
        return wait_for(self.call("POST", path, body))

    def post_once(self, path: str, body: Any = None) -> Any:
        return wait_for(self.call_once(path, body))

    async def call_once(self, path: str, body: Any = None) -> Any:
        return self._json(path, await self._send("POST", path, body, self.timeout))

    async def call(self, method: str, path: str, body: Any = None, extra_seconds: float = 0.0) -> Any:
        """The reply's JSON. A failure that may pass is retried, so the call must be safe to repeat."""
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                return self._json(path, await self._send(method, path, body, self.timeout + extra_seconds))
            except _PassingError as error:
                if not pauses:
                    raise RunError(f"{error} Gave up after {len(RETRY_PAUSES) + 1} attempts.") from error
                await asyncio.sleep(pauses.pop(0))

    def field(self, response: Any, path: str, *keys: str) -> Any:
        """`response[keys[0]][keys[1]]...`, where the response came from `path`."""
        try:
            for key in keys:
                response = response[key]
        except (KeyError, TypeError):
            raise RunError(
                f"the response from {self.url}{path} has no {'.'.join(keys)}. Run a stock `vllm serve`, 0.32 or later."
            ) from None
        return response

    async def _send(self, method: str, path: str, body: Any, timeout: float) -> str:
        """On a connection of its own, which no pool limits and no server has closed while it was idle.

        aiohttp ignores HTTP_PROXY, which on a cluster leads outside and cannot reach the server.
        """
        address = self.url + path
        limits = aiohttp.ClientTimeout(total=timeout, connect=self.timeout)
        try:
            async with aiohttp.request(method, address, json=body, timeout=limits) as response:
                text = await response.text("utf-8", errors="replace")
        except TimeoutError as error:
            raise RunError(
                f"{address} did not answer in time. If the server is only slow, raise {self.timeout_flag}."
            ) from error
        except aiohttp.ClientError as error:
            raise _PassingError(f"no connection to {address} ({error}). See the server's log.") from error
        if response.ok:
            return text
        message = f"{address} answered {response.status}: {text[:QUOTED_CHARACTERS]}"
        if response.status == 404:
            needs = (
                "--enable-scale-out, which images need" if path.startswith("/inference") else "VLLM_SERVER_DEV_MODE=1"
            )
            raise NotFound(f"{message} Run a stock `vllm serve`, 0.32 or later, with {needs}.")
        raise (_PassingError if response.status in PASSING_STATUSES else RunError)(message)

    def _json(self, path: str, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError as error:
            raise RunError(
                f"{self.url}{path} answered with something other than JSON: {text[:QUOTED_CHARACTERS]!r}"
            ) from error
