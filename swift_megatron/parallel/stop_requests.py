"""Stop signals: noted when they arrive, and acted on by all ranks after the same step."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from types import FrameType

import torch
import torch.distributed as dist

from swift_megatron.errors import RunError
from swift_megatron.utils.stop_signals import stop_signals


class StoppedError(RunError):
    """The exit status is a shell's for that signal, so that a script does not go on with an unfinished model."""

    def __init__(self, number: signal.Signals, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


class AbandonedStep(RunError):
    """Raised on all ranks at once, before the step has changed a weight. `stop_signal` is 0 if none caused it."""

    def __init__(self, message: str, stop_signal: int = 0) -> None:
        super().__init__(message)
        self.stop_signal = stop_signal


class _Inbox:
    """Python runs a handler only once the main thread is back from C, but writes to the wake-up pipe at once."""

    def __init__(self) -> None:
        self.received = 0
        self._numbers: list[signal.Signals] = []
        self._pipe: int | None = None

    def pending(self) -> int:
        if self._pipe is not None and not self.received:
            with contextlib.suppress(BlockingIOError):
                arrived = [number for number in os.read(self._pipe, 1 << 16) if number in self._numbers]
                self.received = self.received or next(iter(arrived), 0)
        return self.received

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self._numbers = stop_signals()
        with contextlib.ExitStack() as stack:
            stack.callback(self.__init__)  # type: ignore[misc]
            for number in self._numbers:
                stack.callback(signal.signal, number, signal.signal(number, self._note))
            if self._numbers:
                self._pipe, writer = os.pipe()
                for end in (self._pipe, writer):
                    os.set_blocking(end, False)
                    stack.callback(os.close, end)
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer, warn_on_full_buffer=False))
            yield

    def _note(self, number: int, _: FrameType | None) -> None:
        self.received = self.received or number
        signal.signal(signal.SIGINT, signal.default_int_handler)


_inbox = _Inbox()


def pending_signal() -> int:
    """The stop signal that this process has had, or 0. Any thread may ask."""
    return _inbox.pending()


@contextlib.contextmanager
def stop_requests(host_group: dist.ProcessGroup) -> Iterator[Callable[[], signal.Signals | None]]:
    """Gives a collective that returns the signal which any rank has had. A second Ctrl-C interrupts at once."""

    def agree() -> signal.Signals | None:
        highest = torch.tensor(_inbox.received, device="cpu")
        if host_group.size() > 1:
            dist.all_reduce(highest, dist.ReduceOp.MAX, host_group)
        return signal.Signals(number) if (number := int(highest)) else None

    with _inbox.listening():
        yield agree
