"""The user's side of a chat: typed or piped lines, replies and Ctrl-C. Imports no torch."""

import contextlib
import importlib
import io
import signal
import sys
from collections.abc import Iterator
from typing import Protocol

from swift_megatron.errors import printable


class Screen(Protocol):
    def is_typed(self) -> bool:
        """Whether a person types the lines."""

    def read(self, prompt: str) -> str | None:
        """The next line, or None at the end of the input."""

    def write(self, text: str) -> bool:
        """Add to the reply. True once the user has asked to stop it."""

    def note(self, text: str) -> None:
        """Something that is no part of a reply."""


class LocalScreen:
    """This process's own streams. Only replies go to standard output."""

    def __init__(self) -> None:
        self._output, self._stopped = sys.stdout, False
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        self._edits = self.is_typed() and self._output.isatty()
        if self._edits:
            # It gives `input` line editing and a history.
            importlib.import_module("readline")

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Whatever else is printed inside goes to standard error."""
        earlier = signal.getsignal(signal.SIGINT)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        finally:
            signal.signal(signal.SIGINT, earlier)

    def is_typed(self) -> bool:
        return sys.stdin is not None and sys.stdin.isatty()

    def read(self, prompt: str) -> str | None:
        if not self.is_typed():
            line = sys.stdin.readline() if sys.stdin else ""
            return line.removeprefix("\ufeff").rstrip("\r\n") if line else None
        while True:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                with contextlib.redirect_stdout(self._output if self._edits else sys.stderr):
                    line = input(prompt)
                self._stopped = False
                signal.signal(signal.SIGINT, self._stop_reply)
                return line
            except KeyboardInterrupt:
                self.note("\nType exit or press Ctrl-D to leave.")
            except EOFError:
                self.note("")
                return None

    def write(self, text: str) -> bool:
        print(printable(text), end="", file=self._output, flush=True)
        return self._stopped

    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def _stop_reply(self, *_: object) -> None:
        """A second Ctrl-C ends the command."""
        self._stopped = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
