"""Atomic saves: a checkpoint gets its name once all of it is on the disk, and only then do older ones go."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from swift_megatron.checkpoint.adapter_origin import ORIGIN_FILE
from swift_megatron.checkpoint.blocks import TensorBlock, weight_blocks
from swift_megatron.checkpoint.learner_state import optimizer_blocks, optimizer_counters
from swift_megatron.checkpoint.run_folder import LOGS, hidden
from swift_megatron.checkpoint.saved_run import STATE_FILE
from swift_megatron.checkpoint.shards import write_shards
from swift_megatron.config import TrainConfig
from swift_megatron.engine.learner import Learner
from swift_megatron.errors import CheckpointError, RunError
from swift_megatron.models.export import save_adapter, save_model
from swift_megatron.models.files.manifest import Listing, Manifest, list_files
from swift_megatron.models.files.published import FORM_FILE
from swift_megatron.models.files.shard_files import INDEX_FILE
from swift_megatron.utils.background import in_background
from swift_megatron.utils.run_names import MERGED, checkpoints_in
from swift_megatron.utils.system import os_errors_as, sync


class CheckpointWriter:
    """The constructor and `save` are collective. `announce` is told of each checkpoint once it is complete."""

    def __init__(self, config: TrainConfig, run: Path, tokenizer: Any, announce: Callable[[Path], None]) -> None:
        self._config, self._run, self._tokenizer, self._announce = config, run, tokenizer, announce
        self._main = dist.get_rank() == 0
        # Its own group, so that a save in the background cannot cross training's collectives.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=config.ddp_timeout))
        self._pending: Future[Path] | None = None
        self._removing: Future[None] | None = None
        # The newest checkpoint, until the older ones have been weighed against it as a sound one.
        self._untried: int | None = None

    def save(
        self, step: int, learners: Mapping[str, Learner], state: dict[str, Any], others: Iterable[TensorBlock] = ()
    ) -> None:
        """Call `collect` with `wait` first. Only the main rank's `state` is stored. `others` belong to no learner."""
        self._untried = step
        config, folder = self._config, self._run / f"checkpoint-{step}"
        blocks = list(others)
        counters = {}
        with self._reporting(folder):
            for role, learner in learners.items():
                learner.sync_params()
                self._write_for_transformers(role, learner, folder)
                blocks += weight_blocks(role, learner.model)
                if not config.no_save_optim:
                    blocks += optimizer_blocks(role, learner)
                    counters[role] = optimizer_counters(learner)
        blocks = [block for block in blocks if block.written]
        if config.async_save:
            blocks = [dataclasses.replace(block, data=block.data.to("cpu", copy=True)) for block in blocks]

        def finish() -> Path:
            with self._reporting(folder):
                shards = write_shards(blocks, hidden(folder), self._group)
                if self._main:
                    (hidden(folder) / STATE_FILE).write_text(json.dumps(state | {"optimizers": counters}))
                    self._publish(folder, shards)
            return folder

        if config.async_save:
            self._pending = in_background(finish)
        else:
            self._announce(finish())

    def collect(self, *, wait: bool, best: int | None, sound: int) -> None:
        """Announce a background save that has ended, or raise its error; then apply `--save_total_limit`.

        The checkpoint of step `best` is kept, and so is the newest up to step `sound`: a later one may have diverged.
        """
        if self._pending and (wait or self._pending.done()):
            pending, self._pending = self._pending, None
            self._announce(pending.result())
        if self._main and self._config.save_total_limit and self._untried and not self._pending:
            self._untried = None if self._untried <= sound else self._untried
            self._await_removal()
            self._removing = in_background(lambda: self._remove_old(best, sound))
        if wait or not self._config.async_save:
            self._await_removal()

    def _await_removal(self) -> None:
        removing, self._removing = self._removing, None
        if removing:
            remedy = "Check its permissions, then run the command again with --resume_from_checkpoint auto."
            with os_errors_as(RunError, f"Could not remove an old checkpoint from {self._run}", remedy):
                removing.result()

    def _write_for_transformers(self, role: str, learner: Learner, folder: Path) -> None:
        model, weights = learner.model, self._config.save_safetensors
        write = save_adapter if model.source.adapter else save_model
        if role == "policy":
            write(model, self._tokenizer, hidden(folder), weights=weights)
            if model.source.adapter and self._config.merge_lora:
                save_model(model, self._tokenizer, hidden(_merged(folder)))
        elif weights:
            write(model, self._tokenizer, hidden(folder) / role)

    def _publish(self, folder: Path, shards: Listing) -> None:
        try:
            seal(hidden(folder), shards)
        except CheckpointError as error:
            raise OSError(f"rank 0 cannot see what another rank wrote, as if they shared no disk ({error})") from None
        for log in filter(Path.exists, (self._run / name for name in LOGS)):
            sync(log)
        if hidden(_merged(folder)).exists():
            seal(hidden(_merged(folder)), {})
            hidden(_merged(folder)).rename(_merged(folder))
        hidden(folder).rename(folder)
        sync(self._run)

    def _remove_old(self, best: int | None, sound: int) -> None:
        """The newest, the newest sound one and the best always stay, even under a limit of 1."""
        assert self._config.save_total_limit is not None
        folders = dict(checkpoints_in(self._run))
        newest = [next(iter(folders), None), next((step for step in folders if step <= sound), None)]
        protected = {*newest, best} & folders.keys()
        others = [step for step in folders if step not in protected]
        for step in others[max(0, self._config.save_total_limit - len(protected)) :]:
            for folder in filter(Path.exists, (_merged(folders[step]), folders[step])):
                shutil.rmtree(folder.rename(hidden(folder)))

    @contextlib.contextmanager
    def _reporting(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Writers of tokenizers and tensors raise many types, bare Exception among them.
            if self._main:
                for partial in (hidden(folder), hidden(_merged(folder))):
                    shutil.rmtree(partial, ignore_errors=True)
            kept = "".join(f" {path.name} is intact." for _, path in checkpoints_in(self._run)[:1])
            raise RunError(
                f"Could not save {folder}: {error}.{kept} Check the folder's free space and permissions, "
                "then run the command again with --resume_from_checkpoint auto."
            ) from error


def seal(folder: Path, shards: Listing) -> None:
    """Put a written folder on the disk and add its manifest. Configs and tokenizers stay free to be edited."""
    own = [*folder.glob(INDEX_FILE), *folder.glob(STATE_FILE), *folder.glob(ORIGIN_FILE), *folder.glob(FORM_FILE)]
    own += folder.rglob("*.safetensors")
    manifest = Manifest(folder, shards | list_files(folder, own))
    manifest.check_sizes(shards)
    manifest.write()
    for path in (*folder.rglob("*"), folder):
        sync(path)


def _merged(folder: Path) -> Path:
    return folder.with_name(folder.name + MERGED)
