"""Holds a job's turns until the trainer's own devices sample with that job's weights."""

import asyncio
import time
from collections.abc import Callable

from swift_megatron.envs.session import TurnSampler
from swift_megatron.types import CompletionOutput, TurnRequest

# Long enough for a quick tool to answer, so that its episode keeps its cache.
SETTLE_SECONDS = 0.01
# Episodes on another rank may hold what those here wait for, so an idle engine is given back even if none here asks.
_LINGER_SECONDS = 1.0


class Relay:
    """A `TurnSampler`. Any thread may read `asked`, the number of turns that have no answer yet."""

    def __init__(self) -> None:
        self.asked = 0
        # Of the last connection.
        self.idle_seconds = 0.0
        self._engine: TurnSampler | None = None
        self._connected = asyncio.Event()
        self._answered_at = 0.0

    async def generate(self, request: TurnRequest) -> CompletionOutput:
        self.asked += 1
        try:
            while self._engine is None:
                await self._connected.wait()
            return await self._engine.generate(request)
        finally:
            self.asked -= 1
            self._answered_at = time.perf_counter()

    def release(self, episode: int) -> None:
        if self._engine:
            self._engine.release(episode)

    async def connect(self, engine: TurnSampler, wanted_elsewhere: Callable[[], bool]) -> None:
        """Pass turns on, and return at a moment when none is open."""
        self._engine, self._answered_at, self.idle_seconds = engine, time.perf_counter(), 0.0
        self._connected.set()
        try:
            while True:
                await asyncio.sleep(SETTLE_SECONDS)
                self.idle_seconds += 0.0 if self.asked else SETTLE_SECONDS
                idle = 0.0 if self.asked else time.perf_counter() - self._answered_at
                if idle >= (SETTLE_SECONDS if wanted_elsewhere() else _LINGER_SECONDS):
                    return
        finally:
            self._engine = None
            self._connected.clear()
