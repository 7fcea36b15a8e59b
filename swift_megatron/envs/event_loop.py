"""The event loop that all episodes share, on a thread of its own."""

import asyncio
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from swift_megatron.envs.faults import place, users_frames
from swift_megatron.utils.background import in_background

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


class DaemonExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread`. The default has only a few threads, and one that hangs holds up the process's exit."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return in_background(lambda: function(*args, **kwargs))


class EventLoop:
    """One for the whole run, because a tool's client sessions are tied to the loop that opened them."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(DaemonExecutor())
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
