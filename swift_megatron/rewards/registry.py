"""Finds the reward behind a name in `--reward_funcs`."""

import contextlib
import difflib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from swift_megatron.errors import ConfigError
from swift_megatron.plugins.loader import plugin_functions
from swift_megatron.rewards.built_in.functions import BUILT_IN
from swift_megatron.rewards.orm import ORM
from swift_megatron.rewards.orm_table import plugin_orms

# Whose keywords a reward is called with.
Convention = Literal["swift", "trl"]


@dataclass(frozen=True)
class RewardSource:
    """A function, or a class to build one from."""

    target: Callable[..., Any]
    convention: Convention


_registered: dict[str, RewardSource] = {}
# The callables that `train` is given. While it runs, the flags call each by its name in angle brackets.
_lent: dict[str, RewardSource] = {}
_LENT_NAME = re.compile(r"<\w+>")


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


def name_rewards(given: Any) -> tuple[list[str], dict[str, RewardSource]]:
    """The value of `--reward_funcs` for one or several names and callables, and the callables by those names."""
    names: list[str] = []
    callables: dict[str, RewardSource] = {}
    for index, each in enumerate(given if isinstance(given, Sequence) and not isinstance(given, str) else [given]):
        if hasattr(each, "save_pretrained"):
            raise ConfigError(
                f"reward_funcs[{index}] is a model. Save it, and give its folder as the TrainConfig's reward_model."
            )
        if callable(each):
            name, copies = f"<{_own_name(each)}>", 1
            while name in callables:
                copies += 1
                name = f"<{_own_name(each)}_{copies}>"
            callables[name] = RewardSource(each, "swift" if isinstance(each, type | ORM) else "trl")
        elif not isinstance(name := each, str):
            raise ConfigError(f"reward_funcs[{index}] is a {type(each).__name__}. Give a callable or a reward's name.")
        names.append(name)
    return names, callables


def _own_name(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return re.sub(r"\W+", "_", str(getattr(function, "__name__", type(function).__name__)).strip("<>")) or "reward"


@contextlib.contextmanager
def lending_rewards(callables: Mapping[str, RewardSource]) -> Iterator[None]:
    _lent.update(callables)
    try:
        yield
    finally:
        _lent.clear()


def find_reward(name: str) -> RewardSource:
    """The user's own rewards come before the built-in ones."""
    if name in _lent:
        return _lent[name]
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
    if _LENT_NAME.fullmatch(name):
        raise ConfigError(
            f"--reward_funcs {name} stands for a callable of a run that Python started. Give it to train(), or name "
            "a function of a file given to --external_plugins."
        )

    listed = list(dict.fromkeys([*BUILT_IN, *_registered, *orms]))
    nearest = difflib.get_close_matches(name, [*listed, *functions], n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise ConfigError(
        f"--reward_funcs {name} is not a known reward.{hint} Choose from {', '.join(listed)}, or name a function "
        f"or an `orms` entry of a file given to --external_plugins."
    )
