"""The servers of a run: which of them hold its weights, and requests that outlast the loss of one.

A server's own weight label is the truth that all ranks go by. No label is ever given twice, and a restart forgets it,
so an answer is from the weights of a label if the server had that label both before and after.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from swift_megatron.errors import RunError
from swift_megatron.parallel.stop_requests import pending_signal
from swift_megatron.rollout.engines.vllm.client import Client

logger = logging.getLogger(__name__)
T = TypeVar("T")

PROBE_PAUSE = 2.0
# A prompt may itself be what brings the servers down.
MOST_LOSSES = 8
_PRODUCT = "swift-megatron/"


class Server:
    """Attributes:
    label: What it last said of its weights; None before it is asked, and while it does not answer.
    fault: Why it was last of no use.
    calls: The open requests, all sent under `label`.
    """

    def __init__(self, client: Client, changed: Callable[[], None]) -> None:
        self.client, self._changed = client, changed
        self.label: str | None = None
        self.is_down, self.fault = False, ""
        self.calls: set[asyncio.Task[Any]] = set()
        self._probing = asyncio.Lock()
        self._probes_begun = self._last_probe_ended = 0

    async def probe(self) -> str | None:
        """The label, as of some moment after this call began. Callers that wait together share one question."""
        begun_before = self._probes_begun
        async with self._probing:
            if self._last_probe_ended <= begun_before:
                self._probes_begun += 1
                label = await self._ask_label()
                self._last_probe_ended = self._probes_begun
                if label != self.label:
                    self.label = label
                    self.cancel_calls()
                    self._changed()
            return self.label

    def cancel_calls(self) -> None:
        for call in self.calls:
            call.cancel()

    async def _ask_label(self) -> str | None:
        # Unlike /health, this route needs an answer from the engine, and so notices one that hangs.
        path = "/weight_info"
        try:
            label = str(self.client.field(await self.client.call("GET", path), path, "weight_version"))
        except RunError as error:
            if not self.is_down:
                logger.warning("The vLLM server %s is left out until it is back: %s", self.client.url, error)
            self.is_down, self.fault = True, str(error)
            return None
        self.is_down = False
        return label


class ServerPool:
    """One rank's view. All of it runs on one event loop.

    Attributes:
        version: Of the weights that requests must be served with.
        is_loading: Whether requests wait, because the servers are being given that version.
    """

    def __init__(self, clients: Sequence[Client], run: str) -> None:
        self.servers = [Server(client, self.announce) for client in clients]
        self.version: int | None = None
        self.is_loading = False
        self._run, self._series = f"{_PRODUCT}{run}/", 0
        self._timeout = clients[0].timeout
        self._news = asyncio.Event()
        self._first_look: asyncio.Task[None] | None = None
        self._watchers: list[asyncio.Task[None]] = []

    def start_series(self) -> None:
        """No label from before counts any longer, whatever its version. All ranks call this, between rollouts."""
        self._series += 1
        self._first_look = None

    def new_label(self, version: int | None) -> str:
        """With None, for a server whose weights are being replaced."""
        return self._prefix(version) + uuid.uuid4().hex

    def holds_weights(self, server: Server) -> bool:
        return self.version is not None and (server.label or "").startswith(self._prefix(self.version))

    def is_ours(self, server: Server) -> bool:
        return (server.label or "").startswith(self._run)

    def is_another_runs(self, server: Server) -> bool:
        return (server.label or "").startswith(_PRODUCT) and not self.is_ours(server)

    def announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def look(self) -> None:
        """Probe the servers that were up, and go on probing all. A rank that sends nothing never gets here."""
        self._watchers = self._watchers or [asyncio.create_task(_watch(server)) for server in self.servers]
        await asyncio.gather(*(server.probe() for server in self.servers if not server.is_down))

    async def ready_servers(self, is_hopeless: Callable[[], bool] = lambda: False) -> list[Server]:
        """Those that hold the weights, as soon as one does."""
        deadline = time.monotonic() + self._timeout
        while self.is_loading or not (ready := self._ready()):
            if self.is_loading:
                await self._news.wait()
                deadline = time.monotonic() + self._timeout
            # A scheduler's signal ends the servers too, and the run must save before it is killed.
            elif is_hopeless() or pending_signal():
                raise RunError(self._faults())
            elif (left := deadline - time.monotonic()) <= 0:
                raise RunError(
                    f"no server is left, and none came back within {self._timeout:g} s (--vllm_server_timeout). "
                    + self._faults()
                )
            else:
                await _within(min(left, PROBE_PAUSE / 4), self._news)
        return ready

    async def post(
        self, path: str, body: Any, read: Callable[[Client, Any, int], T | None], *, place: int, extra_seconds: float
    ) -> T:
        """What `read` makes of a reply and of the version behind it. If that is None, the request is sent again.

        Args:
            place: Requests with the same one go to the same server.
        """
        self._first_look = self._first_look or asyncio.create_task(self.look())
        await asyncio.shield(self._first_look)
        # Those that failed the request although they are well.
        failed: set[Server] = set()
        for _ in range(MOST_LOSSES):
            server, version = self._choose(await self.ready_servers(), failed, place), self.version
            assert version is not None
            call = asyncio.create_task(_post_under(server.label, server, path, body, extra_seconds))
            server.calls.add(call)
            try:
                await asyncio.wait([call])
                if not call.cancelled() and (answer := read(server.client, call.result(), version)) is not None:
                    return answer
            except RunError:
                failed.add(server)
                if failed.issuperset(self._ready() or self.servers):
                    raise
            finally:
                call.cancel()
                server.calls.discard(call)
        raise RunError(f"a request was lost {MOST_LOSSES} times, last by {server.client.url}. See the server's log.")

    def _prefix(self, version: int | None) -> str:
        return f"{self._run}{self._series}/{version}/"

    def _ready(self) -> list[Server]:
        return [server for server in self.servers if self.holds_weights(server)]

    def _choose(self, ready: list[Server], failed: Collection[Server], place: int) -> Server:
        ready = [server for server in ready if server not in failed] or ready
        usual = self.servers[place % len(self.servers)]
        return usual if usual in ready else ready[place // len(self.servers) % len(ready)]

    def _faults(self) -> str:
        return " ".join(each.fault or f"{each.client.url} lacks this run's weights." for each in self.servers)


async def _watch(server: Server) -> None:
    while True:
        await asyncio.sleep(PROBE_PAUSE)
        await server.probe()


async def _within(seconds: float, event: asyncio.Event) -> None:
    try:
        async with asyncio.timeout(seconds):
            await event.wait()
    except TimeoutError:
        return


async def _post_under(label: str | None, server: Server, path: str, body: Any, extra_seconds: float) -> Any:
    """Ends cancelled unless the server still has the label. Neither its reply nor its error counts then."""
    try:
        reply = await server.client.call("POST", path, body, extra_seconds)
    except RunError as error:
        reply = error
    if await server.probe() != label:
        raise asyncio.CancelledError
    if isinstance(reply, RunError):
        raise reply
    return reply
