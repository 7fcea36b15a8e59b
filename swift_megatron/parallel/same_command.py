"""Ranks that were given different flags would hang in different collectives, or train something that nobody meant."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.config.wording import as_typed
from swift_megatron.errors import ConfigError

# Only rank 0's count. The datasets are compared by their rows, once those are read.
_MAY_DIFFER = {"output_dir", "tensorboard_dir", "wandb_exp_name", "swanlab_exp_name", "dataset", "val_dataset"}
_SAMPLED_PLACES, _SAMPLED_BYTES = 16, 4096


def command_of(config: TrainConfig, resumed_step: int | None, weights: Iterable[Sequence[Path]] = ()) -> dict[str, str]:
    """What all ranks must agree on, under the names that a message gives it.

    `weights` are the files of the model and those of its adapter, since two runs' checkpoints may have one name.
    """
    flags = config.model_dump(mode="json", exclude=_MAY_DIFFER)
    start = "no checkpoint" if resumed_step is None else f"checkpoint-{resumed_step}"
    command = {f"--{name}": as_typed(_without_folders(value)) for name, value in flags.items()}
    return command | {"to resume": start, "weights with the checksum": _sampled_checksum(weights)}


def require_same_command(own: Mapping[str, str], group: dist.ProcessGroup) -> None:
    """Collective."""
    commands: list[Any] = [None] * group.size()
    dist.all_gather_object(commands, own, group)
    for rank, other in enumerate(commands):
        for name, value in commands[0].items():
            if other.get(name) != value:
                raise ConfigError(
                    f"The ranks of one run disagree: rank 0 has {name} {value}, and rank {rank} has {other.get(name)}. "
                    "Give all the same command and the same files. If a scheduler's tasks are meant as separate "
                    "runs, set SWIFT_MEGATRON_SCHEDULER=none."
                )


def _sampled_checksum(weights: Iterable[Sequence[Path]]) -> str:
    """Of a few places in the middle file of each, because every rank reads them."""
    digest = hashlib.sha256()
    for paths in filter(None, weights):
        path = sorted(paths)[len(paths) // 2]
        with path.open("rb") as file:
            for place in range(1, _SAMPLED_PLACES + 1):
                file.seek(path.stat().st_size * place // (_SAMPLED_PLACES + 1))
                digest.update(file.read(_SAMPLED_BYTES))
    return digest.hexdigest()[:12]


def _without_folders(value: Any) -> Any:
    """Each node may keep its copy of a model or a plugin in another place."""
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return PurePath(value).name if isinstance(value, str) and os.path.isabs(os.path.expanduser(value)) else value
