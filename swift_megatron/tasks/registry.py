"""Which trainer serves each task. Looking one up imports no Megatron."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from swift_megatron.config import register_task
from swift_megatron.errors import ConfigError
from swift_megatron.types import SampleKind


@dataclass(frozen=True)
class Task:
    trainer: str | type[Any]
    rows: SampleKind
    scalar_head: bool = False

    def trainer_class(self) -> type[Any]:
        if isinstance(self.trainer, str):
            return pkgutil.resolve_name(f"swift_megatron.trainers.{self.trainer}")
        return self.trainer


_TASKS = {
    "pt": Task("sft:MegatronSFTTrainer", "text"),
    "sft": Task("sft:MegatronSFTTrainer", "completion"),
    "dpo": Task("dpo:MegatronDPOTrainer", "pair"),
    "kto": Task("kto:MegatronKTOTrainer", "labelled"),
    "orpo": Task("reference_free:MegatronORPOTrainer", "pair"),
    "simpo": Task("reference_free:MegatronSimPOTrainer", "pair"),
    "cpo": Task("reference_free:MegatronCPOTrainer", "pair"),
    "rm": Task("reward_model:MegatronRewardTrainer", "pair", scalar_head=True),
    "grpo": Task("grpo:MegatronGRPOTrainer", "prompt"),
    "ppo": Task("ppo:MegatronPPOTrainer", "prompt"),
}


def register_trainer(name: str, trainer: type[Any]) -> None:
    """Make `--rlhf_type <name>` run `trainer`. It takes the rows and flags of DPO."""
    register_task(name)
    _TASKS[name] = Task(trainer, "pair")


def find_task(name: str) -> Task:
    if name not in _TASKS:
        raise ConfigError(
            f"--rlhf_type {name} is not built in, and no file in --external_plugins registers it. "
            f"Choose from {', '.join(list(_TASKS)[2:])}."
        )
    return _TASKS[name]
