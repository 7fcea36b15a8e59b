"""Answers the `swift.*` imports of reward plugins where no installed package does."""

import logging
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from swift_megatron.rewards.built_in import BUILT_IN
from swift_megatron.rewards.orm import ORM, AsyncORM

# The table in which plugins store their classes.
orms: dict[str, Any] = dict(BUILT_IN)

_REWARD_MODULES = ("swift.rewards", "swift.rewards.orm", "swift.plugin", "swift.plugin.orm")
_REWARD_NAMES = {"orms": orms, "ORM": ORM, "AsyncORM": AsyncORM, **{cls.__name__: cls for cls in BUILT_IN.values()}}
_MODULES: dict[str, dict[str, Any]] = {
    "swift": {},
    "swift.utils": {"get_logger": lambda: logging.getLogger("swift")},
    **dict.fromkeys(_REWARD_MODULES, _REWARD_NAMES),
}


class _StandIns(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__])


_STAND_INS = _StandIns()


def provide_swift_imports() -> None:
    # Python asks the last finder only for what the others lack, so an installed ms-swift always comes first.
    if _STAND_INS not in sys.meta_path:
        sys.meta_path.append(_STAND_INS)


def plugin_orms() -> dict[str, Any]:
    """What plugins stored in `orms`, be that our table or the table of an installed ms-swift."""
    tables = [getattr(sys.modules.get(name), "orms", {}) for name in _REWARD_MODULES]
    return {
        name: reward
        for table in (orms, *tables)
        for name, reward in table.items()
        if reward is not BUILT_IN.get(name) and not getattr(reward, "__module__", "").startswith("swift.")
    }
