"""Standard output and error that outlast their reader: a closed pipe or terminal must not end a run."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _LastingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except UnicodeEncodeError as error:
            self.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
        except OSError:
            self._give_up()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._give_up()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _give_up(self) -> None:
        """At the descriptor, so that native code, child processes and Python's last flush are spared too."""
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def lasting_output() -> Iterator[None]:
    """Whatever is printed inside, by this package or a user's plugin, is dropped if it cannot be written."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in ((sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr)):
            # Python has None for a stream that was closed when it started.
            lasting: Any = _LastingStream(stream or stack.enter_context(open(os.devnull, "w")))
            stack.enter_context(redirect(lasting))
            stack.callback(lasting.flush)
        yield
