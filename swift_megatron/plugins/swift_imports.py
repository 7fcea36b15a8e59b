"""Provides the `swift.*` imports of plugins where no installed package does."""

import functools
import logging
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from swift_megatron.errors import ConfigError

REWARD_MODULES = ("swift.rewards", "swift.rewards.orm", "swift.plugin", "swift.plugin.orm")
ROLLOUT_MODULES = (
    *("swift.rollout", "swift.rollout.multi_turn", "swift.rollout.gym_env"),
    *("swift.plugin", "swift.plugin.multi_turn", "swift.plugin.env"),
)
# By name, as these read the config, which loads plugins.
_REWARD_NAMES = "swift_megatron.rewards.orm_table:SWIFT_NAMES"
_ROLLOUT_NAMES = "swift_megatron.envs.swift.names:SWIFT_NAMES"
_OPENENV_WRAPPER = "swift_megatron.envs.swift.openenv_wrapper:OpenEnvWrapper"
# Example plugins also define reward-model plugins and context managers. No flag can select those.
_UNREAD_TABLES = ("rm_plugins", "prms", "context_managers")
_UNAVAILABLE_FUNCTIONS = ("to_device", "get_template", "get_model_tokenizer", "get_model_processor")


def _get_logger(*args: Any, **kwargs: Any) -> logging.Logger:
    logger = logging.getLogger("swift")
    for level in ("info", "warning"):
        vars(logger).setdefault(f"{level}_once", functools.cache(getattr(logger, level)))
    return logger


_MODULES: dict[str, dict[str, Any]] = {
    "swift": {"get_logger": _get_logger},
    "swift.utils": {"get_logger": _get_logger},
    **{name: {} for name in (*REWARD_MODULES, *ROLLOUT_MODULES)},
    **{
        f"swift.{name}": {}
        for name in (
            *("infer_engine", "infer_engine.protocol", "template", "model", "rewards.rm_plugin", "rewards.prm"),
            *("llm", "llm.infer", "llm.infer.protocol", "llm.template", "plugin.rm_plugin"),
            *("plugin.context_manager", "rollout.openenv_wrapper"),
        )
    },
}


@functools.cache
def _placeholder(name: str) -> Any:
    """It can be imported, subclassed and used in an annotation. Calling it says what is missing."""
    if name in _UNREAD_TABLES:
        return {}

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(
            f"A plugin uses ms-swift's {name}, which exists here only so that the plugin can be imported. "
            "Install ms-swift, or write the plugin without it."
        )

    return refuse if name in _UNAVAILABLE_FUNCTIONS else type(name, (), {"__init__": refuse, "__module__": "swift.llm"})


class _StandIns(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> Any:
            if name == "OpenEnvWrapper":
                return pkgutil.resolve_name(_OPENENV_WRAPPER)
            # ms-swift offers each of these from several modules, and from others in each release.
            if not name.startswith("_") and name in (names := pkgutil.resolve_name(_ROLLOUT_NAMES)):
                return names[name]
            if name[0].isupper() or name in (*_UNREAD_TABLES, *_UNAVAILABLE_FUNCTIONS):
                return _placeholder(name)
            raise AttributeError(name)

        vars(module).update(_MODULES[module.__name__], __getattr__=missing)
        if module.__name__ in REWARD_MODULES:
            vars(module).update(pkgutil.resolve_name(_REWARD_NAMES))


_STAND_INS = _StandIns()


def provide_swift_imports() -> None:
    # Python asks the last finder only for what the others lack, so an installed ms-swift always comes first.
    if _STAND_INS not in sys.meta_path:
        sys.meta_path.append(_STAND_INS)
