"""For a run inside a program that lives on after it, such as a notebook's kernel."""

import asyncio
import contextlib
import gc
import traceback
from collections.abc import Iterator

from swift_megatron.errors import SwiftMegatronError


@contextlib.contextmanager
def outside_running_loop() -> Iterator[None]:
    """Let rewards and callbacks run event loops of their own on this thread, which asyncio refuses inside another.

    The caller's loop is blocked until the run returns anyway.
    """
    with contextlib.ExitStack() as stack:
        if loop := asyncio._get_running_loop():
            if task := asyncio.current_task():
                asyncio._leave_task(loop, task)
                stack.callback(asyncio._enter_task, loop, task)
            asyncio._set_running_loop(None)
            stack.callback(asyncio._set_running_loop, loop)
        yield


@contextlib.contextmanager
def freeing_the_models() -> Iterator[None]:
    """A kernel keeps the last exception, whose frames would keep the weights and leave no room for the next run.

    An unforeseen error keeps its frames, for a debugger.
    """
    import torch

    try:
        yield
    except (SwiftMegatronError, KeyboardInterrupt, MemoryError, torch.OutOfMemoryError) as error:
        _clear_frames(error, set())
        raise
    finally:
        gc.collect()


def _clear_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        _clear_frames(error.__cause__, seen)
        _clear_frames(error.__context__, seen)
