"""Post-training of language models on Megatron-Core. Each public name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from swift_megatron.version import __version__ as __version__

if TYPE_CHECKING:
    from swift_megatron.algorithms.policy_losses import PolicyLossInputs, register_policy_loss
    from swift_megatron.algorithms.preference import Pairs
    from swift_megatron.api import train
    from swift_megatron.config import TrainConfig
    from swift_megatron.config.plugin_flags import register_flag
    from swift_megatron.models.families import ModelFamily, register_model_family
    from swift_megatron.rewards.registry import register_reward
    from swift_megatron.tasks.registry import register_trainer
    from swift_megatron.trainers.base import BaseMegatronTrainer
    from swift_megatron.trainers.dpo import MegatronDPOTrainer
    from swift_megatron.trainers.grpo import MegatronGRPOTrainer
    from swift_megatron.trainers.kto import MegatronKTOTrainer
    from swift_megatron.trainers.ppo import MegatronPPOTrainer
    from swift_megatron.trainers.reference_free import MegatronCPOTrainer, MegatronORPOTrainer, MegatronSimPOTrainer
    from swift_megatron.trainers.reward_model import MegatronRewardTrainer
    from swift_megatron.trainers.rlhf import MegatronRLHFTrainer
    from swift_megatron.trainers.sft import MegatronSFTTrainer

__all__ = [
    "BaseMegatronTrainer",
    "MegatronCPOTrainer",
    "MegatronDPOTrainer",
    "MegatronGRPOTrainer",
    "MegatronKTOTrainer",
    "MegatronORPOTrainer",
    "MegatronPPOTrainer",
    "MegatronRLHFTrainer",
    "MegatronRewardTrainer",
    "MegatronSFTTrainer",
    "MegatronSimPOTrainer",
    "ModelFamily",
    "Pairs",
    "PolicyLossInputs",
    "TrainConfig",
    "register_flag",
    "register_model_family",
    "register_policy_loss",
    "register_reward",
    "register_trainer",
    "train",
]

_MODULES = {
    "BaseMegatronTrainer": "trainers.base",
    "MegatronCPOTrainer": "trainers.reference_free",
    "MegatronDPOTrainer": "trainers.dpo",
    "MegatronGRPOTrainer": "trainers.grpo",
    "MegatronKTOTrainer": "trainers.kto",
    "MegatronORPOTrainer": "trainers.reference_free",
    "MegatronPPOTrainer": "trainers.ppo",
    "MegatronRLHFTrainer": "trainers.rlhf",
    "MegatronRewardTrainer": "trainers.reward_model",
    "MegatronSFTTrainer": "trainers.sft",
    "MegatronSimPOTrainer": "trainers.reference_free",
    "ModelFamily": "models.families",
    "Pairs": "algorithms.preference",
    "PolicyLossInputs": "algorithms.policy_losses",
    "TrainConfig": "config",
    "register_flag": "config.plugin_flags",
    "register_model_family": "models.families",
    "register_policy_loss": "algorithms.policy_losses",
    "register_reward": "rewards.registry",
    "register_trainer": "tasks.registry",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
