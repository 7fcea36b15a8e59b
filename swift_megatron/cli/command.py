"""A user's training command, as `megatron sft`, `check` and `verify` all receive it."""

import os
import re
from pathlib import PurePath

from swift_megatron.config import ParsedCommand
from swift_megatron.config.command_line.arguments import Arguments, read_arguments
from swift_megatron.config.command_line.parsing import TRAINING_COMMANDS, parse_arguments
from swift_megatron.errors import ConfigError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def parse_training_command(argv: list[str], *, needs_dataset: bool = True) -> ParsedCommand:
    return parse_arguments(*read_training_command(argv), needs_dataset=needs_dataset)


def read_training_command(argv: list[str]) -> tuple[str, Arguments]:
    """Read `[NAME=value ...] [megatron] pt|sft|rlhf [file] flags...`.

    The assignments, and the unset variables of the file's `ENV` map, go into this process's environment.
    """
    words = list(argv)
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        os.environ[assignment[1]] = assignment[2]
        del words[0]
    if words and PurePath(words[0]).name == "megatron":
        del words[0]
    if not words or words[0] not in TRAINING_COMMANDS:
        raise ConfigError(
            f"Expected a training command, which starts with one of {', '.join(TRAINING_COMMANDS)}, "
            "such as `megatron sft --model <model> --dataset <file>`."
        )
    return words[0], read_flags(words[1:])


def read_flags(argv: list[str]) -> Arguments:
    """Read `[file] flags...`, and set the unset variables of the file's `ENV` map."""
    arguments = read_arguments(argv)
    for name, value in arguments.env.items():
        try:
            os.environ.setdefault(name, value)
        except (ValueError, OSError) as error:
            raise ConfigError(f"ENV cannot set {name!r}: {error}.") from None
    return arguments
