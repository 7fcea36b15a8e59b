"""The table `orms`, in which plugins written for ms-swift store their reward classes."""

import sys
from typing import Any

from swift_megatron.plugins.swift_imports import REWARD_MODULES
from swift_megatron.rewards.built_in.functions import BUILT_IN
from swift_megatron.rewards.orm import ORM, AsyncORM

orms: dict[str, Any] = dict(BUILT_IN)
# What `swift.rewards` offers where ms-swift is not installed.
SWIFT_NAMES = {"orms": orms, "ORM": ORM, "AsyncORM": AsyncORM, **{cls.__name__: cls for cls in BUILT_IN.values()}}


def plugin_orms() -> dict[str, Any]:
    """What plugins stored in `orms`, be that our table or the table of an installed ms-swift."""
    tables = [getattr(sys.modules.get(name), "orms", {}) for name in REWARD_MODULES]
    return {
        name: reward
        for table in (orms, *tables)
        for name, reward in table.items()
        if reward is not BUILT_IN.get(name) and not getattr(reward, "__module__", "").startswith("swift.")
    }
