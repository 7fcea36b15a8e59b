"""Calls users' code so that whatever it does reaches its episode as a result or as an ordinary exception."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from swift_megatron.envs.worker import Worker

# What a cancelled call gets for its `finally` blocks.
_UNWIND_SECONDS = 1.0


class CallTimeout(TimeoutError):
    """`--tool_timeout` ran out, which a `TimeoutError` of the function's own does not mean."""


class Calls:
    """One episode's. Each is a task of its own, so one that resists being cancelled can be left behind.

    Attributes:
        running: The function's name and the starting time of each call in progress. Any thread may copy it.
    """

    def __init__(self) -> None:
        self.running: dict[asyncio.Task[Any], tuple[str, float]] = {}
        self._worker = Worker()

    async def run(self, work: partial[Any], seconds: float | None) -> Any:
        name, task = _name(work.func), asyncio.create_task(self._contained(work))
        # Reading the error of a call that was left behind keeps asyncio from printing it.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        self.running[task] = name, time.perf_counter()
        try:
            await asyncio.wait([task], timeout=seconds)
            if not task.done():
                raise CallTimeout(f"{name} did not return within --tool_timeout {seconds:g} seconds")
        finally:
            del self.running[task]
            if task.cancel():
                await asyncio.wait([task], timeout=_UNWIND_SECONDS)
        try:
            return task.result()
        except asyncio.CancelledError as error:
            raise RuntimeError(f"{name} raised CancelledError") from error

    def close(self) -> None:
        self._worker.close()

    async def _contained(self, work: partial[Any]) -> Any:
        try:
            return await self._worker.call(work)
        except (Exception, asyncio.CancelledError):
            raise
        except BaseException as error:
            raise RuntimeError(f"{_name(work.func)} raised {error!r}") from error


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
