"""Reads the environment variables that place a process in a run."""

import os

from swift_megatron.errors import ConfigError

COUNTS = range(1, 65537)
PORTS = range(1, 65536)


def is_set(name: str) -> bool:
    return bool(os.environ.get(name, "").strip())


def number(name: str, allowed: range, hint: str = "") -> int | None:
    """None if the variable is unset or empty."""
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 10 and int(text) in allowed):
        raise ConfigError(f"{name}={text} is not valid: give a whole number from {allowed[0]} to {allowed[-1]}{hint}.")
    return int(text)


def required(name: str, allowed: range, because: str) -> int:
    """`because` names the variable that is of no use without this one."""
    value = number(name, allowed)
    if value is None:
        raise ConfigError(
            f"{because}={os.environ.get(because)} is set, but {name} is not, so this process cannot tell its place in "
            f"the run. Set {name}, or unset {because} to run alone."
        )
    return value
