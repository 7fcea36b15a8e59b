"""Post-training of language models on Megatron-Core. Each public name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from swift_megatron.version import __version__ as __version__

if TYPE_CHECKING:
    from swift_megatron.algorithms.policy_losses import PolicyLossInputs as PolicyLossInputs
    from swift_megatron.algorithms.policy_losses import register_policy_loss as register_policy_loss
    from swift_megatron.algorithms.preference import Pairs as Pairs
    from swift_megatron.api import train as train
    from swift_megatron.config import TrainConfig as TrainConfig
    from swift_megatron.config.plugin_flags import register_flag as register_flag
    from swift_megatron.models.families import ModelFamily as ModelFamily
    from swift_megatron.models.families import register_model_family as register_model_family
    from swift_megatron.rewards.registry import register_reward as register_reward
    from swift_megatron.tasks.registry import register_trainer as register_trainer
    from swift_megatron.trainers.base import BaseMegatronTrainer as BaseMegatronTrainer
    from swift_megatron.trainers.dpo import MegatronDPOTrainer as MegatronDPOTrainer
    from swift_megatron.trainers.gkd import MegatronGKDTrainer as MegatronGKDTrainer
    from swift_megatron.trainers.grpo import MegatronGRPOTrainer as MegatronGRPOTrainer
    from swift_megatron.trainers.kto import MegatronKTOTrainer as MegatronKTOTrainer
    from swift_megatron.trainers.ppo import MegatronPPOTrainer as MegatronPPOTrainer
    from swift_megatron.trainers.reference_free import MegatronCPOTrainer as MegatronCPOTrainer
    from swift_megatron.trainers.reference_free import MegatronORPOTrainer as MegatronORPOTrainer
    from swift_megatron.trainers.reference_free import MegatronSimPOTrainer as MegatronSimPOTrainer
    from swift_megatron.trainers.reward_model import MegatronRewardTrainer as MegatronRewardTrainer
    from swift_megatron.trainers.rlhf import MegatronRLHFTrainer as MegatronRLHFTrainer
    from swift_megatron.trainers.sft import MegatronSFTTrainer as MegatronSFTTrainer

_MODULES = {
    "BaseMegatronTrainer": "trainers.base",
    "MegatronCPOTrainer": "trainers.reference_free",
    "MegatronDPOTrainer": "trainers.dpo",
    "MegatronGKDTrainer": "trainers.gkd",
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
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
