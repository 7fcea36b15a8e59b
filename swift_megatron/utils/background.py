"""Work on a thread that never holds up the exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """An executor joins its threads at exit; this daemon lets a run stop while a dead peer blocks `work`."""
    future: Future[T] = Future()
    # From here on it cannot be cancelled, which would leave the thread no place for its result.
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
