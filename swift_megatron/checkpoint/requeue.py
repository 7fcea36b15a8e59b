"""Slurm runs a requeued job's script again from the top. Each training command then goes on in the folder it had."""

import hashlib
import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from swift_megatron.config import TrainConfig
from swift_megatron.utils.run_names import versions_in
from swift_megatron.utils.system import replacing

_MARK_FILE = ".slurm_job"
_FORMAT_VERSION = 1
# Scripts often put the time of day into these.
_LABELS = {"wandb_exp_name", "swanlab_exp_name", "tensorboard_dir"}
# A script may call train() several times with equal flags, and other rows or rewards.
_calls: Counter[str] = Counter()


@dataclass(frozen=True)
class Job:
    """One training command of a Slurm job.

    Attributes:
        mark: What the command leaves in its folder. Other jobs, and its own job's other commands, may share the
            `--output_dir`.
        folder: The one that it had before a requeue, if it got that far.
    """

    mark: str
    requeued: bool
    folder: Path | None

    @classmethod
    def of(cls, config: TrainConfig) -> Self | None:
        """Call it once for each run, with `config` as the user gave it."""
        if not (job_id := os.environ.get("SLURM_JOB_ID")):
            return None
        output, requeued = Path(config.output_dir).expanduser(), os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        flags = json.dumps(config.model_dump(mode="json", exclude_defaults=True, exclude=_LABELS), sort_keys=True)
        _calls[flags] += 1
        # Without versions the folder holds one run, so a changed flag does not make it another command.
        command = [hashlib.sha256(flags.encode()).hexdigest(), _calls[flags]] if config.add_version else None
        mark = json.dumps({"version": _FORMAT_VERSION, "job": job_id, "command": command})
        folders = [output, *(path for _, path in versions_in(output))] if requeued else []
        return cls(mark, requeued, next((folder for folder in folders if _mark_in(folder) == mark.encode()), None))

    def leave_mark(self, folder: Path) -> None:
        with replacing(folder / _MARK_FILE) as draft:
            draft.write_text(self.mark)


def _mark_in(folder: Path) -> bytes | None:
    try:
        return (folder / _MARK_FILE).read_bytes()
    except OSError:
        return None
