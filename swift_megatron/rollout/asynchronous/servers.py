"""Gives a background sampler each version of the weights at the right moment."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from swift_megatron.rollout.engines.background import BackgroundSampler
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.types import CompletionOutput, TurnRequest


class Servers:
    """Jobs enter in the order of their versions."""

    def __init__(self, sampler: BackgroundSampler, *, in_flight: bool) -> None:
        self.sampler, self._in_flight = sampler, in_flight
        self._captured = self._loaded = -1
        self._door, self._empty = asyncio.Lock(), asyncio.Event()
        self._empty.set()
        self._inside = 0
        self._loading: asyncio.Task[None] | None = None
        # The seconds without a job so far, and since when there has been none.
        self._idle: tuple[float, float | None] = 0.0, None

    def capture(self, version: int) -> None:
        """Collective, on the main thread."""
        if version != self._captured:
            self.sampler.capture(version)
            self._captured = version

    @contextlib.asynccontextmanager
    async def holding(self, version: int) -> AsyncIterator[None]:
        """Inside, that version samples; with updates in flight, that or a newer one."""
        async with self._door:
            if version > self._loaded and not self._in_flight:
                await self._empty.wait()
            self._inside += 1
            self._idle = self.idle_seconds, None
            self._empty.clear()
            if version > self._loaded:
                self._loaded, self._loading = version, asyncio.create_task(self._load(version, self._loading))
            loading = self._loading
        try:
            assert loading is not None
            # A job that is dropped must not break off a transfer that others wait for.
            await asyncio.shield(loading)
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._idle = self.idle_seconds, time.perf_counter()
                self._empty.set()

    async def stop(self) -> None:
        if self._loading:
            self._loading.cancel()
            await asyncio.gather(self._loading, return_exceptions=True)

    @property
    def idle_seconds(self) -> float:
        """Since the first job. Any thread may ask."""
        seconds, since = self._idle
        return seconds if since is None else seconds + time.perf_counter() - since

    async def _load(self, version: int, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        await self.sampler.load(version)


@dataclass(frozen=True)
class ServedTurns:
    """The `TurnSampler` of a job that has entered."""

    sampler: BackgroundSampler
    params: SamplingParams

    async def generate(self, request: TurnRequest) -> CompletionOutput:
        return await self.sampler.turn(request, self.params)

    def release(self, episode: int) -> None:
        """vLLM evicts the blocks that were used longest ago."""
