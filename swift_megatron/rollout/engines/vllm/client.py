"""HTTP calls to one `vllm serve`, with time-outs and bounded retries."""

import time
from dataclasses import dataclass
from typing import Any

import requests

from swift_megatron.errors import RunError

RETRY_PAUSES = (1.0, 4.0)
POLL_PAUSE = 0.5
# Overload, or a gateway that lost the server. vLLM's own 500 means that the engine failed, which a retry cannot mend.
PASSING_STATUSES = (429, 502, 503, 504)
QUOTED_CHARACTERS = 500


class _PassingError(RunError):
    """A failure that may be gone on the next attempt."""


@dataclass(frozen=True)
class Client:
    url: str
    timeout: float

    def wait_until_up(self, deadline: float) -> bool:
        """Whether /health answered before `time.monotonic()` reached the deadline."""
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._send("GET", "/health", None, left)
            except RunError:
                time.sleep(min(POLL_PAUSE, left))
            else:
                return True
        return False

    def get(self, path: str) -> Any:
        return self._repeat("GET", path, None, self.timeout)

    def post(self, path: str, body: Any = None, extra_seconds: float = 0.0) -> Any:
        """A call that is safe to repeat."""
        return self._repeat("POST", path, body, self.timeout + extra_seconds)

    def post_once(self, path: str, body: Any = None) -> Any:
        return self._json(path, self._send("POST", path, body, self.timeout))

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

    def _repeat(self, method: str, path: str, body: Any, timeout: float) -> Any:
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                return self._json(path, self._send(method, path, body, timeout))
            except _PassingError as error:
                if not pauses:
                    raise RunError(f"{error} Gave up after {len(RETRY_PAUSES) + 1} attempts.") from error
                time.sleep(pauses.pop(0))

    def _send(self, method: str, path: str, body: Any, timeout: float) -> requests.Response:
        address = self.url + path
        try:
            with requests.Session() as session:
                # A cluster's HTTP_PROXY leads outside and cannot reach the server.
                session.trust_env = False
                response = session.request(method, address, json=body, timeout=(min(self.timeout, timeout), timeout))
        except requests.Timeout as error:
            raise RunError(
                f"{address} did not answer in time. If the server is only slow, raise --vllm_server_timeout."
            ) from error
        except requests.RequestException as error:
            raise _PassingError(f"no connection to {address} ({error}). See the server's log.") from error
        if response.ok:
            return response
        message = f"{address} answered {response.status_code}: {response.text[:QUOTED_CHARACTERS]}"
        if response.status_code == 404:
            message += " Run a stock `vllm serve`, 0.32 or later, with VLLM_SERVER_DEV_MODE=1."
        raise (_PassingError if response.status_code in PASSING_STATUSES else RunError)(message)

    def _json(self, path: str, response: requests.Response) -> Any:
        try:
            return response.json()
        except ValueError as error:
            raise RunError(
                f"{self.url}{path} answered with something other than JSON: {response.text[:QUOTED_CHARACTERS]!r}"
            ) from error
