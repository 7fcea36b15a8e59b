"""The flags with which a run trains as TRL's trainer does when it is left to its defaults, on one process."""

from typing import Any

from swift_megatron.errors import ConfigError

_COMMON = {"lr": 1e-6, "lr_decay_style": "linear", "weight_decay": 0.0, "adam_beta2": 0.999, "global_batch_size": 8}
_BY_TASK: dict[str, dict[str, Any]] = {
    "dpo": {"max_length": 1024, "truncation_strategy": "right", "loss_scale": "last_round+trailing_newline"},
    "grpo": {"loss_type": ["dapo"], "beta": 0.0, "temperature": 1.0},
}


def trl_defaults(task: str, *, counts_steps: bool) -> dict[str, Any]:
    """`counts_steps` says that `--train_iters` is given, which epochs would overrule."""
    if task not in _BY_TASK:
        raise ConfigError(
            f"TRL's defaults are known for {' and '.join(_BY_TASK)}, not for {task}. Make a TrainConfig with the flags "
            "under 'Defaults that differ' in docs/migrating.md."
        )
    return _COMMON | _BY_TASK[task] | ({} if counts_steps else {"num_train_epochs": 3})
