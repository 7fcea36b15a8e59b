"""Finds the reward behind a name in `--reward_funcs`."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from swift_megatron.errors import ConfigError
from swift_megatron.plugins.loader import plugin_functions
from swift_megatron.rewards.built_in.functions import BUILT_IN
from swift_megatron.rewards.orm_table import plugin_orms

# Whose keywords a reward is called with.
Convention = Literal["swift", "trl"]


@dataclass(frozen=True)
class RewardSource:
    """A function, or a class to build one from."""

    target: Callable[..., Any]
    convention: Convention


_registered: dict[str, RewardSource] = {}


def register_reward(name: str, function_or_class: Callable[..., Any]) -> None:
    """Make a reward available as `--reward_funcs <name>`, in place of any other of that name.

    Args:
        name: What `--reward_funcs` calls it.
        function_or_class: A function, called as TRL calls one, with `prompts`, `completions`, `completion_ids` and
            the dataset's columns. Or a class, built with `args=<the run's flags>` and called as ms-swift calls an
            ORM. Either may be async, and returns a number or None for each completion.
    """
    if not isinstance(name, str) or not callable(function_or_class):
        raise ConfigError(
            f"register_reward takes a name and then a function or class, but got {name!r} and {function_or_class!r}."
        )
    _registered[name] = RewardSource(function_or_class, "swift" if isinstance(function_or_class, type) else "trl")


def find_reward(name: str) -> RewardSource:
    """The user's own rewards come before the built-in ones."""
    orms, functions = plugin_orms(), plugin_functions()
    if name in _registered:
        return _registered[name]
    if name in orms:
        return RewardSource(orms[name], "swift")
    if name in functions:
        (path, function), *others = functions[name]
        for other_path, other in others:
            if other is not function:
                raise ConfigError(f"--reward_funcs {name} is defined in both {path} and {other_path}. Rename one.")
        return RewardSource(function, "trl")
    if name in BUILT_IN:
        return RewardSource(BUILT_IN[name], "swift")

    listed = list(dict.fromkeys([*BUILT_IN, *_registered, *orms]))
    nearest = difflib.get_close_matches(name, [*listed, *functions], n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise ConfigError(
        f"--reward_funcs {name} is not a known reward.{hint} Choose from {', '.join(listed)}, or name a function "
        f"or an `orms` entry of a file given to --external_plugins."
    )
