"""Takes async functions that only block off the event loop. ms-swift makes every method of an `Env` async."""

import asyncio
import contextvars
import dis
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache, partial
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

# A call may hold the loop for the first. A function is moved once its calls have overrun that by the second.
_FAIR_SECONDS, _MOST_OVERRUN_SECONDS = 0.01, 0.25
_overruns: WeakKeyDictionary[CodeType, float] = WeakKeyDictionary()


async def finish(call: Awaitable[Any], on_thread: Callable[[Callable[[], Any]], Awaitable[Any]]) -> Any:
    """Await the call, or give it to `on_thread` if its function has no `await` and has been slow.

    A quick function stays, because its author may count on nothing else running meanwhile. So does one that awaits,
    because what it awaits belongs to the loop.
    """
    if not inspect.iscoroutine(call) or _awaits(code := call.cr_code):
        return await call
    if _overruns.get(code, 0.0) > _MOST_OVERRUN_SECONDS:
        return await on_thread(partial(contextvars.copy_context().run, _run, call, asyncio.get_running_loop()))
    start = time.perf_counter()
    try:
        return await call
    finally:
        _overruns[code] = max(0.0, _overruns.get(code, 0.0) + time.perf_counter() - start - _FAIR_SECONDS)


@lru_cache(maxsize=1024)
def _awaits(code: CodeType) -> bool:
    return any(each.opname == "YIELD_VALUE" for each in dis.get_instructions(code))


def _run(call: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Any:
    # A client that it builds, for other methods to await, asks which loop it belongs to.
    asyncio._set_running_loop(loop)
    try:
        call.send(None)
    except StopIteration as end:
        return end.value
    finally:
        asyncio._set_running_loop(None)
