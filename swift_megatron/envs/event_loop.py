"""The event loop that all episodes share, on a thread of its own."""

import asyncio
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from swift_megatron.envs.faults import place, users_frames

T = TypeVar("T")


@dataclass(frozen=True)
class Stall:
    """Users' async code that does not give the loop back.

    Attributes:
        seconds: How long the loop has not turned.
        own_seconds: How much of that this one call has taken.
    """

    function: str
    place: str
    seconds: float
    own_seconds: float


class EventLoop:
    """One for the whole run, because a tool's client sessions are tied to the loop that opened them."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        self._unanswered_since: float | None = None
        self._blocker: tuple[FrameType, float] | None = None

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def stall(self) -> Stall | None:
        """To be asked again and again, from one other thread."""
        now, since = time.monotonic(), self._unanswered_since
        if since is None:
            self._unanswered_since, self._blocker = now, None
            self._loop.call_soon_threadsafe(setattr, self, "_unanswered_since", None)
            return None
        frames = users_frames(traceback.walk_stack(sys._current_frames()[self._thread.ident or 0]))
        if not frames:
            return None
        outermost = frames[-1][0]
        if self._blocker is None or self._blocker[0] is not outermost:
            self._blocker = outermost, now
        return Stall(outermost.f_code.co_name, place(*frames[0]), now - since, now - self._blocker[1])

    def _run(self) -> None:
        while True:
            # These leave the loop from any task that users' code has started. Whoever awaits that task gets them too.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
