"""Errors that the command line shows as one message, without a traceback."""

import re
import traceback

# All but the tab and the newline, and the marks that reverse the direction of a line.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With control characters spelt out, so that text from a file or a model cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: _spelt_out(ord(match[0])), text)


def _spelt_out(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


class SwiftMegatronError(Exception):
    """The message names the place, the cause and the remedy."""

    exit_code = 1

    def __str__(self) -> str:
        return printable(super().__str__())

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the message, after the traceback of any exception that caused it."""
        cause = traceback.format_exception(self.__cause__) if self.__cause__ else []
        return [*(printable(part.rstrip()) for part in cause), f"{type(self).__name__}: {self}"]


class UserError(SwiftMegatronError):
    """A mistake in a command or in the files that it names."""

    exit_code = 2


class ConfigError(UserError):
    """A flag, or a combination of flags, cannot work."""


class DataError(UserError):
    """A dataset cannot be read or has no usable rows."""


class ModelError(UserError):
    """A model or adapter is missing, incomplete or unsupported."""


class CheckpointError(UserError):
    """A checkpoint is damaged or does not belong to this run."""


class RunError(SwiftMegatronError):
    """A run that started cannot go on: a failed reward, weight sync or save."""
