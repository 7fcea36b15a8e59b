"""The tasks, and the families of tasks that share flags."""

from typing import TYPE_CHECKING

from swift_megatron.config.wording import did_you_mean

if TYPE_CHECKING:
    from swift_megatron.config.train_config import TrainConfig

SUPERVISED = ("pt", "sft")
REFERENCE_FREE = ("orpo", "simpo", "cpo")
ONLINE = ("grpo", "ppo")
WITH_REFERENCE = ("dpo", "kto", *ONLINE)
RLHF = ("dpo", "kto", *REFERENCE_FREE, "rm", *ONLINE)
ALL_TASKS = (*SUPERVISED, *RLHF)

_registered: set[str] = set()


def register_task(name: str) -> None:
    """Let `--rlhf_type <name>` through. Such a task takes the flags of DPO."""
    _registered.add(name)


def is_known_task(name: str) -> bool:
    return name in ALL_TASKS or name in _registered


def flag_task(task: str) -> str:
    """The built-in task whose flags and defaults `task` takes."""
    return task if task in ALL_TASKS else "dpo"


def uses_reference(config: "TrainConfig") -> bool:
    """Whether the task and its flags call for a reference model. A registered trainer may still do without."""
    if config.task in ONLINE:
        return config.log_kl or bool(config.kl_coef if config.task == "ppo" else config.beta)
    return flag_task(config.task) in WITH_REFERENCE and not config.reference_free


def command_of(task: str) -> str:
    """How a user asks for `task`."""
    return f"megatron {task}" if task in SUPERVISED else f"megatron rlhf --rlhf_type {task}"


def unknown_task_message(task: str) -> str:
    return (
        f"--rlhf_type {task} is unknown.{did_you_mean(task, RLHF)} Choose from {', '.join(RLHF)}, "
        "or name the file that registers it with --external_plugins."
    )
