"""Work on threads and ranks whose first failure reaches everyone who waits for it."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from swift_megatron.errors import RunError, SwiftMegatronError
from swift_megatron.parallel.stop_requests import AbandonedStep, pending_signal
from swift_megatron.utils.background import in_background

T = TypeVar("T")
SAMPLE = "Sampling from vLLM"


def on_cuda() -> bool:
    return "nccl" in dist.get_backend()


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, because the caller's may already run an event loop, as a notebook's does."""
    return in_background(lambda: asyncio.run(work)).result()


class LoopThread:
    """An event loop that no code of the user's can hold up."""

    def __init__(self) -> None:
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def idle() -> None:
            closing = asyncio.Event()
            started.set_result((asyncio.get_running_loop(), closing))
            await closing.wait()

        self._ended = in_background(lambda: asyncio.run(idle()))
        self._loop, self._closing = started.result()

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """From another loop. Cancelling this cancels `work`."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def close(self) -> None:
        """Cancels all that still runs."""
        if not self._ended.done():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._ended.result()


async def off_the_loop(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_background(work))


async def all_or_none(jobs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Results in order. The first failure is raised at once, and cancels the other jobs."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def concurrently(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Results in order. The first failure is raised at once."""
    futures = [in_background(job) for job in jobs]
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


def on_every_rank(action: str, work: Callable[[], T]) -> list[T]:
    """Each rank's result. A failure on any rank is raised on all, as "`action` failed" and its cause."""
    outcome, cause = _attempt(action, work)
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    for each in outcomes:
        if isinstance(each, SwiftMegatronError):
            raise each from cause
    return outcomes


def on_first_rank(action: str, work: Callable[[], T]) -> T:
    """Rank 0's result, or its failure, on every rank."""
    outcome, cause = _attempt(action, work) if dist.get_rank() == 0 else (None, None)
    shared: list[Any] = [outcome]
    dist.broadcast_object_list(shared, src=0)
    if isinstance(shared[0], SwiftMegatronError):
        raise shared[0] from cause
    return shared[0]


@contextmanager
def abandoning_the_step() -> Iterator[None]:
    """Around work that fails on all ranks at once, so that the run saves before it stops."""
    try:
        yield
    except RunError as error:
        raise AbandonedStep(str(error), pending_signal()) from error


def describe_failure(action: str, error: Exception) -> SwiftMegatronError:
    if isinstance(error, SwiftMegatronError):
        return type(error)(f"{action} failed: {error}")
    return RunError(f"{action} failed: {type(error).__name__}: {error}")


def _attempt(action: str, work: Callable[[], T]) -> tuple[T | SwiftMegatronError, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return describe_failure(action, error), error
