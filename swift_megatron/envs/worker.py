"""The thread on which one episode's sync code runs."""

import asyncio
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from swift_megatron.utils.background import in_background

T = TypeVar("T")
_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Worker:
    """One thread, because such things as SQLite connections belong to the thread that made them.

    A thread cannot be stopped. One whose call is given up is left behind, and the next call gets a new one.
    """

    def __init__(self) -> None:
        self._jobs: _Jobs | None = None

    async def run(self, work: Callable[[], T]) -> T:
        if self._jobs is None:
            jobs = self._jobs = _Jobs()
            in_background(lambda: _serve(jobs))
        future: Future[T] = Future()
        self._jobs.put((work, future))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.close()
            raise

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        work, future = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except (SystemExit, StopIteration) as error:
                # The first would end the event loop, and a future cannot hold the second.
                future.set_exception(RuntimeError(f"it raised {error!r}"))
            except BaseException as error:
                future.set_exception(error)
