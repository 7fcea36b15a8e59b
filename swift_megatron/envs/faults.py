"""Says what went wrong in users' code, and where."""

import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

_LONGEST_TEXT = 500
_LIBRARIES = (
    "<",
    f"{Path(__file__).parents[1]}/",
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
)


def describe(error: BaseException) -> str:
    """Its type and text, then the innermost line of users' code that it, or its cause, passed through."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = str(error)
    text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    tracebacks = [each.__traceback__ for each in (error, error.__cause__) if each]
    frames = users_frames(pair for each in tracebacks for pair in traceback.walk_tb(each))
    return type(error).__name__ + (f": {text}" if text else "") + (f" ({place(*frames[-1])})" if frames else "")


def users_frames(stack: Iterable[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    """The frames, with their lines, of plugins and of other files that belong to no installed library."""
    return [
        (frame, line)
        for frame, line in stack
        if str(frame.f_globals.get("__name__")).startswith("swift_megatron_plugin_")
        or not frame.f_code.co_filename.startswith(_LIBRARIES)
    ]


def place(frame: FrameType, line: int) -> str:
    return f"{frame.f_code.co_filename}, line {line}"
