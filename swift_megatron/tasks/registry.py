"""Adds a user's trainer as a task, and finds a task's record."""

import dataclasses
import inspect
from typing import Any

from swift_megatron.config.tasks import BUILT_IN, REWARDED, TASKS, Role, TaskSpec, unknown_task_message
from swift_megatron.errors import ConfigError

# By trainer. SFT comes after pre-training, whose trainer it shares, and the abstract trainers borrow a task.
_BASES = {f"swift_megatron.trainers.{spec.trainer}": spec for spec in BUILT_IN.values()} | {
    "swift_megatron.trainers.base:BaseMegatronTrainer": BUILT_IN["sft"],
    "swift_megatron.trainers.rlhf:MegatronRLHFTrainer": BUILT_IN["dpo"],
}


def register_trainer(name: str, trainer: type[Any]) -> None:
    """Make `--rlhf_type <name>` run `trainer`, with the rows and flags of the built-in trainer that it subclasses.

    Under a built-in task's name, it takes that task's place and keeps its flags.
    """
    ancestors = (f"{cls.__module__}:{cls.__name__}" for cls in getattr(trainer, "__mro__", ()))
    base = next((_BASES[ancestor] for ancestor in ancestors if ancestor in _BASES), None)
    if not isinstance(name, str) or base is None:
        raise ConfigError(
            "register_trainer takes a name and then a subclass of one of our trainers, such as MegatronDPOTrainer, "
            f"but got {name!r} and {trainer!r}."
        )
    if inspect.isabstract(trainer):
        raise ConfigError(f"{trainer.__name__} must define {', '.join(sorted(trainer.__abstractmethods__))}.")
    spec = BUILT_IN.get(name, base)
    if spec.online != base.online or {*spec.roles} - {"reference"} != {*base.roles} - {"reference"}:
        raise ConfigError(
            f"{trainer.__name__} needs the flags of {base.base_task}, so it cannot replace {name}. Give it a new name."
        )
    if not getattr(trainer, "needs_reference", True) and (base.base_task in REWARDED or base.base_task == "kto"):
        raise ConfigError(f"{trainer.__name__} sets `needs_reference`, which only a trainer of pairs may. Remove it.")
    roles: tuple[Role, ...] = tuple(role for role in spec.roles if role != "reference")
    if getattr(trainer, "needs_reference", False) and (name not in BUILT_IN or "reference" in spec.roles):
        roles = ("reference", *roles)
    kind = spec.sample_kind if spec.trainer == base.trainer else base.sample_kind
    TASKS[name] = dataclasses.replace(
        spec, trainer=trainer, sample_kind=kind, roles=roles, scalar_head=base.scalar_head, eval_metrics=None
    )


def find_task(name: str) -> TaskSpec:
    if name not in TASKS:
        raise ConfigError(unknown_task_message(name))
    return TASKS[name]
