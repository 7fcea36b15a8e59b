"""Finds the checkpoint that a command resumes, and reads what it records. Needs no process group and no Megatron."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_megatron.checkpoint.requeue import Job
from swift_megatron.config import TrainConfig
from swift_megatron.errors import CheckpointError
from swift_megatron.models.files.locate import refuse_foreign_checkpoint
from swift_megatron.models.files.manifest import MANIFEST_FILE, Manifest, NewerFormatError
from swift_megatron.utils.run_names import checkpoints_in, newest_checkpoints

STATE_FILE = "run_state.json"


@dataclass(frozen=True)
class SavedRun:
    """A checkpoint whose files all have their sizes. docs/checkpoints.md lists the keys of `state`."""

    manifest: Manifest
    state: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "SavedRun":
        manifest = Manifest.read(folder)
        if STATE_FILE not in manifest.files:
            raise CheckpointError(
                f"{folder} holds weights only, so there is no run to resume. Start from it with --finetune true."
            )
        manifest.check_sizes(manifest.files)
        manifest.check_contents([STATE_FILE])
        return cls(manifest, json.loads((folder / STATE_FILE).read_bytes()))

    @property
    def folder(self) -> Path:
        return self.manifest.folder

    @property
    def step(self) -> int:
        return self.state["trainer"]["step"]

    @property
    def tree_budget(self) -> int:
        """A run from before prefix trees had each branch of a chat as a row of its own."""
        return self.state["origin"].get("tree_budget", 0)

    @property
    def gate_up_apart(self) -> bool:
        """Earlier releases gave the experts' gate and up an A each, even if the starting adapter had one for both."""
        return not self.state["origin"].get("shares_a")

    @property
    def reads_images(self) -> bool:
        """A run from before images dropped the rows that had any, and its models had no towers."""
        return self.state["origin"].get("reads_images", False)


def find_saved_run(config: TrainConfig, job: Job | None = None) -> tuple[SavedRun | None, list[str]]:
    """What the command resumes, if anything, with notes, such as of a damaged checkpoint that was passed over."""
    notes: list[str] = []
    if job and job.folder and (own := checkpoints_in(job.folder)):
        return _first_whole([folder for _, folder in own])
    if job and job.requeued:
        notes.append(f"Slurm has requeued this job, but {config.output_dir} has no checkpoint of it with these flags.")
    if config.resume_from_checkpoint == "auto":
        if not (job and job.folder) and (newest := newest_checkpoints(Path(config.output_dir).expanduser())):
            return _first_whole(newest)
    elif config.resume_from_checkpoint:
        return _named(config.resume_from_checkpoint, "--resume_from_checkpoint"), notes
    flag = resuming_flag(config)
    return (_named(getattr(config, flag), f"--{flag}") if flag else None), notes


def _first_whole(folders: list[Path]) -> tuple[SavedRun, list[str]]:
    damage: list[CheckpointError] = []
    for folder in folders:
        try:
            return SavedRun.read(folder), [f"A newer checkpoint is passed over: {error}" for error in damage]
        except NewerFormatError:
            raise
        except CheckpointError as error:
            damage.append(error)
    raise damage[0]


def resuming_flag(config: TrainConfig) -> str | None:
    """The flag that names a run to resume under `--finetune false`. Beside an adapter, the model is only its base."""
    given = [flag for flag in ("mcore_adapter", "mcore_model") if getattr(config, flag)]
    return given[0] if given and not config.finetune else None


def _named(name: str, flag: str) -> SavedRun:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        raise CheckpointError(f"{flag} {name} is not a folder. Give a checkpoint-<step> folder or a run's folder.")
    if not (folder / MANIFEST_FILE).exists():
        refuse_foreign_checkpoint(folder, flag)
        folder = next(iter(newest_checkpoints(folder)), folder)
    return SavedRun.read(folder)
