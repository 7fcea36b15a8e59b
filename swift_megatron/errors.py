"""Errors that the command line shows as one message, without a traceback."""


class SwiftMegatronError(Exception):
    """The message names the place, the cause and the remedy."""

    exit_code = 1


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
