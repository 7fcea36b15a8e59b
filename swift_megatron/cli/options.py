"""Options of `megatron check` and `verify`, which may stand anywhere among the words of a training command."""

import argparse
from collections.abc import Callable
from typing import NoReturn, TypeVar

from swift_megatron.cli.main import COMMANDS
from swift_megatron.errors import ConfigError

Number = TypeVar("Number", int, float)


class OptionParser(argparse.ArgumentParser):
    """`parse_known_args` gives the options and the training command."""

    def __init__(self, command: str) -> None:
        super().__init__(
            prog=f"megatron {command}",
            usage="%(prog)s [options] [NAME=value ...] [megatron] pt|sft|rlhf [flags]",
            description=COMMANDS[command][1],
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def positive(kind: Callable[[str], Number], most: int) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"give a number above 0 and at most {most:,}")
        return value

    return number
