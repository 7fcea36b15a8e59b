"""The thread on which one episode's sync code runs."""

import asyncio
import inspect
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from swift_megatron.envs.blocking import finish
from swift_megatron.utils.background import in_background

# A result or an error. As a future's exception, some errors would be refused and others lose their traceback.
_Ending = tuple[Any, BaseException | None]
_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[_Ending]] | None]


class Worker:
    """One thread, because such things as SQLite connections belong to the thread that made them.

    A thread cannot be stopped. One whose call is given up is left behind, and the next call gets a new one.
    """

    def __init__(self) -> None:
        self._jobs: _Jobs | None = None

    async def call(self, work: Callable[[], Any]) -> Any:
        """Sync code runs on the thread, and async code on the loop unless it only blocks."""
        result = work() if inspect.iscoroutinefunction(work) else await self._run(work)
        return await finish(result, self._run) if inspect.isawaitable(result) else result

    async def _run(self, work: Callable[[], Any]) -> Any:
        if (jobs := self._jobs) is None:
            jobs = self._jobs = _Jobs()
            in_background(lambda: _serve(jobs))
        future: Future[_Ending] = Future()
        jobs.put((work, future))
        try:
            result, error = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if future.running() and jobs is self._jobs:
                self.close()
            raise
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        work, future = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result((work(), None))
            except BaseException as error:
                future.set_result((None, error))
