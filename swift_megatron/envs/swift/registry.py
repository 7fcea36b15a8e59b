"""The tables `multi_turns` and `envs`, in which plugins written for ms-swift store their classes."""

import difflib
import inspect
import sys
from typing import Any

from swift_megatron.errors import ConfigError
from swift_megatron.plugins.swift_imports import ROLLOUT_MODULES

multi_turns: dict[str, Any] = {}
envs: dict[str, Any] = {}


def is_library(value: Any) -> bool:
    """Whether it comes from this package or from an installed ms-swift, rather than from a plugin."""
    return (getattr(value, "__module__", None) or "").partition(".")[0] in ("swift", "swift_megatron")


def find_scheduler(name: str) -> Any:
    return _find("--multi_turn_scheduler", name, "multi_turns", multi_turns)


def find_env(name: str, source: str) -> Any:
    """`source` is the flag or the column that names it."""
    env = _find(source, name, "envs", envs)
    if inspect.isclass(env):
        lacking = {each for each in ("reset", "step") if not hasattr(env, each)}
        if lacking := lacking | set(getattr(env, "__abstractmethods__", ())):
            raise ConfigError(
                f"{source} {name}: {env.__name__} does not define {', '.join(sorted(lacking))}. "
                "An environment needs reset, step and close."
            )
    return env


def _find(source: str, name: str, table_name: str, own: dict[str, Any]) -> Any:
    """An installed ms-swift has tables of its own, whose built-in entries give way to ours."""
    table = dict(own)
    for module in filter(None, map(sys.modules.get, ROLLOUT_MODULES)):
        table |= {key: each for key, each in vars(module).get(table_name, {}).items() if not is_library(each)}
    if not isinstance(name, str) or name not in table:
        hint = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(str(name), table, n=1))
        raise ConfigError(
            f"{source} {name} is not in `{table_name}`, which holds {', '.join(sorted(table))}.{hint} "
            f"A file given to --external_plugins adds one with {table_name}[{name!r}] = YourClass."
        )
    if not callable(table[name]):
        raise ConfigError(
            f"{source} {name}: {table_name}[{name!r}] is an instance of {type(table[name]).__name__}. Store the class."
        )
    return table[name]
