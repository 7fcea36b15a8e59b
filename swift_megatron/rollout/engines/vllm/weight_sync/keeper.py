"""Keeps the servers supplied with one version of the weights: all when it changes, and any that comes back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from swift_megatron.errors import RunError, SwiftMegatronError
from swift_megatron.rollout.engines.vllm import pool
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.pool import Server, ServerPool
from swift_megatron.rollout.engines.vllm.together import off_the_loop
from swift_megatron.rollout.engines.vllm.weight_sync.transfer import Transfer

logger = logging.getLogger(__name__)

# The first failure of a server that stays up may be the fault of another one in its NCCL group.
_MOST_REFUSALS = 2
_DRAIN_ROUNDS, _DRAIN_SECONDS = 40, 0.25
# vLLM 0.36 fills its GPUs with the KV cache, and lends that to a weight update only once it is cleared.
_PAUSE = "/pause?mode=abort&clear_cache=true"


class WeightKeeper:
    """On rank 0, on the pool's event loop.

    Args:
        inspect: Raises if a restarted server has settings that the run cannot use.
    """

    def __init__(self, servers: ServerPool, transfer: Transfer, inspect: Callable[[Client], None]) -> None:
        self._pool, self._transfer, self._inspect = servers, transfer, inspect
        self._delivering = asyncio.Lock()
        self._claimed: set[Server] = set()
        # Deliveries in a row that failed while the server stayed up.
        self._refusals: dict[Server, int] = {}
        # The label that each server has during its delivery.
        self._in_progress: dict[Server, str] = {}
        self._reviving: asyncio.Task[None] | None = None

    async def discard_all(self) -> None:
        async with self._delivering:
            self._pool.version = None
            await off_the_loop(self._transfer.discard)

    async def load(self, version: int) -> None:
        """Returns once the servers that are up have that version, and at least one does."""
        self._pool.version, self._pool.is_loading = version, True
        try:
            async with self._delivering:
                await off_the_loop(partial(self._transfer.discard, below=version))
                await self._pool.look()
                self._refusals.clear()
                for _ in range(_MOST_REFUSALS):
                    await self._deliver(version, self._needy())
        finally:
            self._pool.is_loading = False
            self._pool.announce()
        self._reviving = self._reviving or asyncio.create_task(self._revive())
        await self._pool.ready_servers(lambda: all(map(self._is_given_up, self._pool.servers)))

    async def _revive(self) -> None:
        while True:
            await asyncio.sleep(pool.PROBE_PAUSE / 4)
            async with self._delivering:
                self._refusals = {server: count for server, count in self._refusals.items() if not server.is_down}
                # One at a time, so that a server which fails again takes no other with it.
                for server in self._needy():
                    if self._pool.version is not None and not self._pool.is_loading:
                        await self._deliver(self._pool.version, [server])

    def _needy(self) -> list[Server]:
        servers = (each for each in self._pool.servers if each.label is not None and not self._is_given_up(each))
        return [each for each in servers if not self._pool.holds_weights(each)]

    def _is_given_up(self, server: Server) -> bool:
        """Until it has been down, or the next version comes."""
        if server in self._claimed and self._pool.is_another_runs(server):
            server.fault = f"{server.client.url} has the weights of another run. Give each run its own servers."
            return True
        return self._refusals.get(server, 0) >= _MOST_REFUSALS

    async def _deliver(self, version: int, servers: Sequence[Server]) -> None:
        before = {server: (server.label, self._refusals.pop(server, 0)) for server in servers}
        restarted = [each for each in servers if each in self._claimed and not self._pool.is_ours(each)]
        paused = await _those_that_pass(servers, lambda server: self._pause(server, restarted=server in restarted))
        clients = [server.client for server in paused]
        faults = await off_the_loop(partial(self._transfer.deliver, version, clients)) if clients else {}
        supplied = await _those_that_pass(paused, lambda each: self._publish(each, version, faults.get(each.client)))
        await asyncio.gather(*(server.probe() for server in servers))
        for server in servers:
            if server not in supplied:
                logger.warning("The vLLM server %s did not get the weights: %s", server.client.url, server.fault)
                label, refusals = before[server]
                if not server.is_down and server.label in (label, self._in_progress.get(server)):
                    self._refusals[server] = refusals + 1
            elif server in restarted:
                logger.warning("The vLLM server %s was restarted, and has the weights again.", server.client.url)
        self._pool.announce()

    async def _pause(self, server: Server, *, restarted: bool) -> None:
        client = server.client
        if restarted:
            await off_the_loop(partial(self._inspect, client))
            self._transfer.note_restart(client)
        # An aborted request returns the tokens that it has. One that was still on its way needs a further pause.
        for _ in range(_DRAIN_ROUNDS):
            await client.call("POST", _PAUSE)
            calls = [call for call in server.calls if not call.done()]
            if not calls or not (await asyncio.wait(calls, timeout=_DRAIN_SECONDS))[1]:
                break
        server.cancel_calls()
        self._in_progress[server] = self._pool.new_label(None)
        await client.call("POST", "/update_weight_version", {"new_version": self._in_progress[server]})
        self._claimed.add(server)

    async def _publish(self, server: Server, version: int, fault: Exception | None) -> None:
        """Drop what the old weights computed, label the new ones, and let the server sample again."""
        if fault:
            raise fault
        client, reset = server.client, "/reset_prefix_cache?reset_running_requests=true"
        if not client.field(await client.call("POST", reset), reset, "success"):
            raise RunError(f"{client.url} kept the prefix cache of the old weights. Give this run its own server.")
        await client.call("POST", "/resume")
        # A retry may have reached a new process, which must not get the label for its start-up weights.
        if await server.probe() != self._in_progress[server]:
            raise RunError(server.fault if server.is_down else f"{client.url} was restarted during a sync.")
        await client.call_once("/update_weight_version", {"new_version": self._pool.new_label(version)})
        server.fault = ""


async def _those_that_pass(servers: Sequence[Server], step: Callable[[Server], Awaitable[None]]) -> list[Server]:
    async def passes(server: Server) -> bool:
        try:
            await step(server)
        except SwiftMegatronError as error:
            server.fault = str(error)
            return False
        return True

    passed = await asyncio.gather(*map(passes, servers))
    return [server for server, ok in zip(servers, passed, strict=True) if ok]
