"""Imports the Python files that `--external_plugins` names."""

import contextlib
import difflib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from swift_megatron.errors import ConfigError
from swift_megatron.plugins.swift_imports import provide_swift_imports
from swift_megatron.utils.quiet import ignore_megatron_warnings

T = TypeVar("T")

_loaded: dict[Path, ModuleType] = {}
# What `train` was given, by the names that stand for it in the flags.
_lent: dict[str, Any] = {}


def load_plugins(paths: Sequence[str]) -> None:
    """Import each file, once in a process. A file may register rewards, losses, trainers, flags and models."""
    for given in paths:
        path = Path(given).expanduser().resolve()
        if not path.exists():
            raise ConfigError(f"--external_plugins: {given} does not exist (looked for {path}). Check the path.")
        if not path.is_file() or path.suffix != ".py":
            raise ConfigError(f"--external_plugins: {given} is not a Python file. Give the path of a .py file.")
        if path not in _loaded:
            _loaded[path] = _import(path)


def with_plugins_if_needed(paths: Sequence[str], resolve: Callable[[], T]) -> T:
    """Call `resolve`. Plugins may take seconds to import, so they are loaded only if it fails without them."""
    try:
        return resolve()
    except ConfigError:
        if not unloaded(paths):
            raise
    load_plugins(paths)
    return resolve()


def unloaded(paths: Sequence[str]) -> list[Path]:
    return [path for given in paths if (path := Path(given).expanduser().resolve()) not in _loaded]


def plugin_functions() -> dict[str, list[tuple[Path, Callable[..., Any]]]]:
    """The public functions at the top level of the loaded files: for each name, the files that have one."""
    functions: dict[str, list[tuple[Path, Callable[..., Any]]]] = {}
    for path, module in _loaded.items():
        for name, value in vars(module).items():
            if callable(value) and not isinstance(value, type) and not name.startswith("_"):
                functions.setdefault(name, []).append((path, value))
    return functions


@contextlib.contextmanager
def lending_object(value: Any) -> Iterator[str]:
    """Gives a name by which `find_in_plugins` finds `value` meanwhile."""
    name = f"<{getattr(value, '__name__', type(value).__name__)}>"
    while name in _lent:
        name = f"<{name}>"
    _lent[name] = value
    try:
        yield name
    finally:
        del _lent[name]


def find_in_plugins(flag: str, name: str) -> Any:
    """What the loaded files call `name` at their top level."""
    if name in _lent:
        return _lent[name]
    found = {path: vars(module)[name] for path, module in _loaded.items() if name in vars(module)}
    if not found:
        known = [each for module in _loaded.values() for each in vars(module) if not each.startswith("_")]
        hint = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, n=1))
        raise ConfigError(f"{flag} {name} is not defined in a file given to --external_plugins.{hint}")
    (path, value), *others = found.items()
    for other_path, other in others:
        if other is not value:
            raise ConfigError(f"{flag} {name} is defined in both {path} and {other_path}. Rename one.")
    return value


def _import(path: Path) -> ModuleType:
    provide_swift_imports()
    ignore_megatron_warnings()
    # A plugin may import the files beside it. Coming last, they hide no installed package.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"swift_megatron_plugin_{len(_loaded)}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[spec.name]
        raise ConfigError(_describe_failure(path, error)) from error
    return module


def _describe_failure(path: Path, error: BaseException) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    place = f"{path}, line {lines[-1]}," if lines else str(path)
    remedy = "Fix the file, or take it out of --external_plugins."
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "swift":
        remedy = (
            "Without ms-swift installed, a plugin can import ORM, AsyncORM, orms and the built-in reward classes "
            "from swift.rewards or swift.plugin, schedulers and environments from swift.rollout, and get_logger from "
            "swift.utils. Remove the other imports."
        )
    return f"The plugin {place} failed to load: {type(error).__name__}: {error}. {remedy}"
