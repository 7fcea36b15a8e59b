"""SIGTERM and Ctrl-C: noted when they arrive, and acted on by all ranks after the same step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import torch
import torch.distributed as dist

from swift_megatron.errors import RunError


class StoppedError(RunError):
    """The exit status is a shell's for that signal, so that a script does not go on with an unfinished model."""

    def __init__(self, number: signal.Signals, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


@contextlib.contextmanager
def stop_requests(device: torch.device) -> Iterator[Callable[[], signal.Signals | None]]:
    """Gives a collective that returns the signal which any rank has had. A second Ctrl-C interrupts at once."""
    received = 0

    def note(number: int, _: FrameType | None) -> None:
        nonlocal received
        received = number
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def agree() -> signal.Signals | None:
        number = received
        if dist.get_world_size() > 1:
            highest = torch.tensor(number, device=device)
            dist.all_reduce(highest, dist.ReduceOp.MAX)
            number = int(highest)
        return signal.Signals(number) if number else None

    # Python delivers signals to the main thread only.
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield agree
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
