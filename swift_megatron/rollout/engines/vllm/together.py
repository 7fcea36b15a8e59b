"""Work on threads and ranks whose first failure reaches everyone who waits for it."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any, TypeVar

import torch.distributed as dist

from swift_megatron.errors import RunError, SwiftMegatronError
from swift_megatron.utils.background import in_background

T = TypeVar("T")


def on_cuda() -> bool:
    return "nccl" in dist.get_backend()


def concurrently(jobs: Sequence[Callable[[], T]], limit: int | None = None) -> list[T]:
    """Results in order, from at most `limit` jobs at a time. The first failure is raised at once."""
    results: dict[int, T] = {}
    waiting = list(enumerate(jobs))
    lock = threading.Lock()

    def work_through() -> None:
        while True:
            with lock:
                if not waiting:
                    return
                index, job = waiting.pop(0)
            results[index] = job()

    workers = [in_background(work_through) for _ in range(min(limit or len(jobs), len(jobs)))]
    try:
        for worker in wait(workers, return_when=FIRST_EXCEPTION).done:
            worker.result()
    finally:
        with lock:
            waiting.clear()
    return [results[index] for index in range(len(jobs))]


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


def _attempt(action: str, work: Callable[[], T]) -> tuple[T | SwiftMegatronError, Exception | None]:
    try:
        return work(), None
    except SwiftMegatronError as error:
        return type(error)(f"{action} failed: {error}"), error
    except Exception as error:
        return RunError(f"{action} failed: {type(error).__name__}: {error}"), error
