"""Fills the tables with the built-in entries, and lists what `swift.rollout` offers without ms-swift installed."""

import dataclasses
from typing import Any

from swift_megatron.envs.swift import protocol
from swift_megatron.envs.swift.gym import Env, GYMScheduler, OpenEnvScheduler
from swift_megatron.envs.swift.math_hints import MathTipsScheduler, SimpleMathEnv, ThinkingModelTipsScheduler
from swift_megatron.envs.swift.registry import envs, multi_turns
from swift_megatron.envs.swift.schedulers import MultiTurnScheduler, RolloutScheduler

BUILT_IN_SCHEDULERS = {
    "gym_scheduler": GYMScheduler,
    "openenv_scheduler": OpenEnvScheduler,
    "math_tip_trick": MathTipsScheduler,
    "thinking_tips_scheduler": ThinkingModelTipsScheduler,
}
BUILT_IN_ENVS = {"math_env": SimpleMathEnv}
multi_turns.update(BUILT_IN_SCHEDULERS)
envs.update(BUILT_IN_ENVS)

_CLASSES = (RolloutScheduler, MultiTurnScheduler, Env, *BUILT_IN_SCHEDULERS.values(), *BUILT_IN_ENVS.values())
SWIFT_NAMES: dict[str, Any] = {
    "multi_turns": multi_turns,
    "envs": envs,
    "Messages": protocol.Messages,
    "remove_response": protocol.remove_response,
    **{cls.__name__: cls for cls in _CLASSES},
    **{name: value for name, value in vars(protocol).items() if dataclasses.is_dataclass(value)},
}
