"""The folder of one run: choosing it, locking it, and never losing what it already holds."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from swift_megatron.checkpoint.requeue import Job
from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.reporting.dashboards import RUN_IDS_FILE
from swift_megatron.reporting.jsonl import COMPLETIONS_FILE, EVAL_COMPLETIONS_FILE, LOG_FILE
from swift_megatron.utils.run_names import MERGED, checkpoints_in, numbered, versions_in
from swift_megatron.utils.system import DISK_REMEDY, os_errors_as, replacing

ARGS_FILE = "args.json"
LOGS = (LOG_FILE, COMPLETIONS_FILE, EVAL_COMPLETIONS_FILE)
_LOCK_FILE = ".lock"


def hidden(folder: Path) -> Path:
    """Where a checkpoint lies while it is being written or deleted."""
    return folder.with_name(f".{folder.name}.partial")


@dataclass(frozen=True)
class RunFolder:
    """Where a run will write. Nothing is created before `claim`.

    Attributes:
        existing: The folder, or None for a new version in `--output_dir`.
        checkpoint: What the run resumes from.
        seen: The folder's checkpoints when it was chosen.
        job: Under Slurm, which may requeue it.
    """

    config: TrainConfig
    existing: Path | None
    checkpoint: Path | None
    seen: list[tuple[int, Path]]
    job: Job | None = None

    @classmethod
    def choose(cls, config: TrainConfig, checkpoint: Path | None, job: Job | None = None) -> "RunFolder":
        output = Path(config.output_dir).expanduser()
        with _reporting(config):
            nearest = next(path for path in (output, *output.absolute().parents) if path.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise ConfigError(f"--output_dir {output}: {nearest} is not a folder that can be written to.")
            folder = None if config.add_version else output
            if checkpoint and config.resume_from_checkpoint == "auto":
                own = [output, *(path for _, path in versions_in(output))]
                folder = checkpoint.parent if checkpoint.parent in own else folder
            folder = (job and job.folder) or folder
            chosen = cls(config, folder, checkpoint, checkpoints_in(folder) if folder else [], job)
            if folder:
                # Another rank may get here while rank 0 still ends the script's previous run.
                if (folder / _LOCK_FILE).exists() and os.environ.get("RANK", "0") == "0":
                    with (folder / _LOCK_FILE).open("rb") as file:
                        _lock(file, fcntl.LOCK_SH)
                chosen._refuse_other_run(folder)
        return chosen

    @contextlib.contextmanager
    def claim(self, step: int) -> Iterator[tuple[Path, list[str]]]:
        """On one rank: hold the folder for a run that starts after `step`. Gives it, with notes for the user."""
        with contextlib.ExitStack() as stack:
            with _reporting(self.config):
                folder = self.existing or self._new_version()
                folder.mkdir(parents=True, exist_ok=True)
                self._refuse_other_run(folder)
                _lock(stack.enter_context((folder / _LOCK_FILE).open("ab")), fcntl.LOCK_EX)
                if checkpoints_in(folder) != self.seen:
                    raise ConfigError(f"Another run saved into {folder} while this one was starting. Start it again.")
                if self.job:
                    self.job.leave_mark(folder)
                for partial in folder.glob(hidden(Path("checkpoint-*")).name):
                    shutil.rmtree(partial)
                notes = self._set_aside(folder, step)
                if self.checkpoint and not self._continues(folder):
                    for log in filter(Path.exists, (self.checkpoint.parent / name for name in (*LOGS, RUN_IDS_FILE))):
                        shutil.copyfile(log, folder / log.name)
                with replacing(folder / ARGS_FILE) as draft:
                    draft.write_text(json.dumps(self.config.model_dump(mode="json"), indent=2))
            yield folder, notes

    def _continues(self, folder: Path) -> bool:
        return self.checkpoint is not None and self.checkpoint.resolve().parent == folder.resolve()

    def _refuse_other_run(self, folder: Path) -> None:
        # A run of ours that ended before its first step left nothing to lose.
        foreign_args = (folder / ARGS_FILE).exists() and not (folder / _LOCK_FILE).exists()
        occupied = foreign_args or (folder / LOG_FILE).exists() or checkpoints_in(folder)
        resumes = self.config.resume_from_checkpoint == "auto" or (self.job and self.job.folder)
        if occupied and not self._continues(folder) and not resumes:
            raise ConfigError(
                f"--output_dir {folder} already holds a run. Go on with it by --resume_from_checkpoint auto, "
                "or start another with --add_version true or a different --output_dir."
            )

    def _new_version(self) -> Path:
        output = Path(self.config.output_dir).expanduser()
        output.mkdir(parents=True, exist_ok=True)
        while True:
            number = max((number for number, _ in versions_in(output)), default=-1) + 1
            folder = output / f"v{number}-{time.strftime('%Y%m%d-%H%M%S')}"
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder

    def _set_aside(self, folder: Path, step: int) -> list[str]:
        """Keep what the run would replace: checkpoints after `step`, or the logs of a run that starts over."""
        later = [path for number, path in numbered(folder, rf"checkpoint-(\d+)(?:{MERGED})?") if number > step]
        if not later and (self._continues(folder) or not (folder / LOG_FILE).exists()):
            return []
        aside = folder / f"superseded-{max((n for n, _ in numbered(folder, r'superseded-([0-9]+)')), default=0) + 1}"
        aside.mkdir()
        for path in filter(Path.exists, (folder / name for name in (ARGS_FILE, *LOGS))):
            shutil.copyfile(path, aside / path.name)
        for path in later:
            path.rename(aside / path.name)
        return [f"What {folder} held from after step {step} is kept in {aside}."]


def _lock(file: IO[bytes], kind: int) -> None:
    """The system drops the lock when its process ends, however that happens."""
    try:
        fcntl.lockf(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise ConfigError(
                f"Another run is writing to {Path(file.name).parent}. Stop it first, or give another --output_dir."
            ) from None
        # Some cluster file systems are mounted without locks.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise


def _reporting(config: TrainConfig) -> contextlib.AbstractContextManager[None]:
    return os_errors_as(ConfigError, f"--output_dir {config.output_dir} cannot be used", DISK_REMEDY)
