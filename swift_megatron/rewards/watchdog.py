"""Watches a reward while it runs: names it when it is slow, and breaks it off on a time-out or a stop signal.

Rewards stay on the calling thread, where their own signal-based time limits work. So a second thread keeps the
time, and interrupts the first with a signal.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn, TypeVar

from swift_megatron.errors import printable

T = TypeVar("T")

# The first note comes after this long, and each later one after twice as long as the last.
NOTE_SECONDS = 10.0
# How long a reward may go on after a stop signal, so that an ordinary step still finishes.
STOP_GRACE_SECONDS = 3.0
# How long a reward may resist being broken off before the process is ended.
LAST_RESORT_SECONDS = 10.0
_POLL_SECONDS = 0.2
# SIGALRM is left to the rewards' own time limits.
_INTERRUPT = signal.SIGVTALRM
_EXIT = os._exit


class BrokenOff(KeyboardInterrupt):
    """Raised inside the reward. As a KeyboardInterrupt it passes `except Exception` and leaves an event loop.

    Attributes:
        stop_signal: The signal that asked for it, or 0 after a time-out.
    """

    def __init__(self, message: str, stop_signal: int) -> None:
        super().__init__(message)
        self.stop_signal = stop_signal


class Watchdog:
    """`stop_signal` gives the signal that has asked the run to stop, or 0. Another thread calls it.

    Attributes:
        leave_behind: For rewards off the main thread, which no signal reaches: told the verdict, while they run on.
    """

    def __init__(self, timeout: float | None, stop_signal: Callable[[], int]) -> None:
        self._timeout, self._stop_signal = timeout, stop_signal
        self.leave_behind: Callable[[BrokenOff], None] | None = None
        self._verdict: BrokenOff | None = None
        self._interrupt_due = False

    def run(self, work: Callable[[], T], running: list[str]) -> T:
        """`running` names the rewards that `work` calls, and may shrink as they finish."""
        self._verdict, self._interrupt_due, done = None, False, threading.Event()
        on_main_thread = threading.current_thread() is threading.main_thread()
        watcher = threading.Thread(target=self._watch, args=(running, done, on_main_thread), daemon=True)
        with self._interruptible() if on_main_thread else contextlib.nullcontext(), _exit_as_exception():
            watcher.start()
            try:
                return _exposed(work)
            finally:
                done.set()
                watcher.join()
                # Whatever the reward made of the interruption, its result cannot be trusted.
                if self._verdict:
                    raise self._verdict

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        def interrupt(number: int, frame: FrameType | None) -> None:
            callers = (caller.f_code for caller, _ in traceback.walk_stack(frame))
            if self._verdict and self._interrupt_due and _exposed.__code__ in callers:
                self._interrupt_due = False
                raise self._verdict

        earlier = signal.signal(_INTERRUPT, interrupt)
        # A regular expression that backtracks holds the GIL, and lets the watcher run only inside a signal handler.
        signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            # A last tick may be on its way, and by default it ends the process.
            signal.signal(_INTERRUPT, earlier or signal.SIG_IGN)

    def _watch(self, running: list[str], done: threading.Event, can_interrupt: bool) -> None:
        start, next_note, stop_at = time.monotonic(), NOTE_SECONDS, None
        while self._verdict is None:
            if done.wait(_POLL_SECONDS):
                return
            waited, reward = time.monotonic() - start, f"reward {' and '.join(running)}"
            if number := self._stop_signal():
                stop_at = stop_at or waited + STOP_GRACE_SECONDS
            if stop_at and waited >= stop_at:
                self._verdict = BrokenOff(f"The {reward} was broken off after {waited:.0f} s.", number)
            elif self._timeout and waited >= self._timeout:
                cause = f"The {reward} did not return within --reward_timeout {self._timeout:g} seconds."
                self._verdict = BrokenOff(f"{cause} Fix it, or raise the limit if it is only slow.", 0)
            elif waited >= next_note:
                next_note *= 2
                limit = "" if self._timeout else "; --reward_timeout sets a limit"
                print(printable(f"Waiting for the {reward} ({waited:.0f} s so far{limit})"), flush=True)
        if self.leave_behind:
            self.leave_behind(self._verdict)
            return
        deadline = time.monotonic() + LAST_RESORT_SECONDS
        while time.monotonic() < deadline:
            if can_interrupt:
                self._interrupt_due = True
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
            if done.wait(5 * _POLL_SECONDS):
                return
        message = f"error: {self._verdict} It would not stop, so the run ends without saving."
        print(printable(message), file=sys.stderr, flush=True)
        _EXIT(128 + self._verdict.stop_signal if self._verdict.stop_signal else 1)


def _exposed(work: Callable[[], T]) -> T:
    """Only what runs below this frame is interrupted, never the cleaning up around it."""
    return work()


@contextlib.contextmanager
def _exit_as_exception() -> Iterator[None]:
    """Code that a reward runs may call `os._exit(0)`, which would pass for a finished run. Its forks still may."""
    pid, main = os.getpid(), threading.main_thread()
    # A reward that was left behind must not keep the main thread from leaving.
    exempt = None if threading.current_thread() is main else main

    def leave(status: int) -> NoReturn:
        if os.getpid() == pid and threading.current_thread() is not exempt:
            raise SystemExit(status)
        _EXIT(status)

    os._exit = leave
    try:
        yield
    finally:
        os._exit = _EXIT
