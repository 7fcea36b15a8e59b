"""One rank's whole run: check, meet the other ranks, load or resume, train."""

import contextlib
import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from swift_megatron.checkpoint.changes import compare_flags, with_origin
from swift_megatron.checkpoint.requeue import Job
from swift_megatron.checkpoint.run_folder import RunFolder
from swift_megatron.checkpoint.saved_run import SavedRun, find_saved_run
from swift_megatron.config import TrainConfig
from swift_megatron.config.train_config import with_plugins
from swift_megatron.errors import RunError
from swift_megatron.parallel.collectives import from_main_rank
from swift_megatron.parallel.same_command import command_of
from swift_megatron.reporting.dashboards import check_dashboards
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.reporting.streams import lasting_output
from swift_megatron.reporting.terminal import Terminal
from swift_megatron.tasks.setup import Setup
from swift_megatron.training.agreement import require_same_rows
from swift_megatron.training.callbacks.create import checked_callbacks, open_events
from swift_megatron.training.hand_back import HandBack
from swift_megatron.training.loaded_models import with_stored_models
from swift_megatron.utils.quiet import ignore_megatron_warnings

if TYPE_CHECKING:
    from swift_megatron.trainers.base import BaseMegatronTrainer


def run_training(
    config: TrainConfig, notes: Sequence[str] = (), callbacks: Sequence[Any] = (), processing_class: Any = None
) -> Path:
    """Returns the run's folder. `callbacks` are transformers' `TrainerCallback`s, or their classes."""
    with lasting_output():
        try:
            return _run(config, notes, callbacks, processing_class)
        except SystemExit as stop:
            place = traceback.extract_tb(stop.__traceback__)[-1]
            raise RunError(
                f"{place.filename}, line {place.lineno}, ended the run with SystemExit({stop.code!r}) before it had "
                "finished. Remove that exit."
            ) from stop


def _run(config: TrainConfig, notes: Sequence[str], callbacks: Sequence[Any], processing_class: Any) -> Path:
    ignore_megatron_warnings()
    if config.external_plugins:
        waiting_for(f"Importing {', '.join(config.external_plugins)}")
    config = with_plugins(config)
    check_dashboards(config)
    callbacks = checked_callbacks(callbacks, config)
    job = Job.of(config)
    saved, remarks = find_saved_run(config, job)
    hand_back = HandBack(config.loaded_models["model"]) if "model" in config.loaded_models else None
    if config.loaded_models or processing_class is not None:
        # No model is saved into a folder that the run would refuse.
        RunFolder.choose(config, saved.folder if saved else None, job)
        config, stored = with_stored_models(config, processing_class, saved)
        remarks += stored
    if saved:
        config = with_origin(config, saved)
        remarks += compare_flags(config, saved)
    if config.mcore_model not in (None, config.model):
        remarks.append("--model: no effect: --mcore_model has its own config and tokenizer.")
    run_folder = RunFolder.choose(config, saved.folder if saved else None, job)
    started_here = not dist.is_initialized()
    waiting_for(f"Reading {config.model} and tokenising {', '.join(config.dataset)}")
    world = int(os.environ.get("WORLD_SIZE", 1)) if started_here else dist.get_world_size()
    setup = Setup.prepare(
        config,
        world,
        tree_budget=saved.tree_budget if saved else None,
        gate_up_apart=bool(saved and saved.gate_up_apart),
        reads_images=saved.reads_images if saved else True,
    )
    if hand_back:
        hand_back.check(setup)
    waiting_for("Importing Megatron-Core")
    try:
        trainer = config.task_spec.trainer_class()(setup)
        folder = _train(trainer, run_folder, saved, [*notes, *remarks], callbacks, hand_back)
    except BaseException:
        # Other ranks may still be in a collective.
        if started_here and world == 1 and dist.is_initialized():
            dist.destroy_process_group()
        raise
    if started_here:
        dist.destroy_process_group()
    return folder


def _train(
    trainer: "BaseMegatronTrainer",
    run_folder: RunFolder,
    saved: SavedRun | None,
    notes: list[str],
    callbacks: Sequence[Any],
    hand_back: HandBack | None,
) -> Path:
    # Megatron takes seconds to import, which a mistake in the flags or the data should not wait for.
    from swift_megatron.parallel.stop_requests import StoppedError
    from swift_megatron.parallel.topology import join_ranks
    from swift_megatron.training.early_stopping import lack_of_gain
    from swift_megatron.training.loop import TrainingLoop
    from swift_megatron.training.loop_state import LoopState
    from swift_megatron.training.resume import Origin, plan_remaining_steps, restore
    from swift_megatron.training.startup_comparison import compare_models

    if trainer.setup.layout.world > 1:
        waiting_for(f"Waiting for all {trainer.setup.layout.world} ranks")
    weights = [files.paths for files in trainer.setup.source.tensor_files()]
    command = command_of(trainer.config, saved.step if saved else None, weights)
    topology = join_ranks(trainer.setup.layout, trainer.config.ddp_timeout, command)
    require_same_rows(trainer.setup.data)
    events = open_events(callbacks, topology.host)
    origin = Origin(trainer, has_callbacks=bool(events.heard))
    if saved:
        waiting_for(f"Comparing the models and the data with {saved.folder}")
        notes += origin.check(saved)
        plan_remaining_steps(trainer, saved)
        progress = LoopState(**saved.state["loop"])
        # The last step's evaluation may be all that is left.
        finished = saved.step >= trainer.total_steps + (progress.unevaluated_lr is not None)
        no_gain = lack_of_gain(trainer.config, progress)
        if finished or no_gain:
            if progress.failure:
                raise RunError(f"{saved.folder} is the end of a run that failed. {progress.failure}")
            if topology.is_main:
                end = f"has reached step {saved.step}" if finished else f"was stopped early: {no_gain}"
                limit = "--train_iters or --num_train_epochs" if finished else "--early_stop_interval"
                Terminal().say(
                    f"{saved.folder} {end}, so nothing is left to train and nothing was changed. "
                    f"Raise {limit} to go on."
                )
            if hand_back:
                hand_back.from_checkpoint(saved.folder)
            return saved.folder.parent
        notes.append(f"Resuming after step {saved.step} from {saved.folder} (saved on {saved.state['layout']}).")
    origin.check_files()
    trainer.warnings += compare_models(trainer, topology)
    with contextlib.ExitStack() as lock:
        folder, remarks = from_main_rank(lambda: lock.enter_context(run_folder.claim(saved.step if saved else 0)))
        waiting_for("Loading the weights")
        trainer.load(topology, folder)
        try:
            record, doubts = origin.settle()
            if saved:
                waiting_for(f"Restoring {saved.folder}")
                restore(trainer, saved)
            loop_state = saved.state["loop"] if saved else {}
            TrainingLoop(trainer, notes + remarks + doubts, record, loop_state, events).run()
            if hand_back:
                hand_back.from_trainer(trainer)
        except BaseException as error:
            # Closing a sampler may wait for other ranks, which know nothing of one rank's failure.
            if topology.layout.world == 1 or isinstance(error, StoppedError):
                trainer.close()
            elif rollouts := getattr(trainer, "rollouts", None):
                rollouts.abandon()
            if isinstance(error, StoppedError):
                _leave_together(lock)
            raise
        trainer.close()
        _leave_together(lock)
    return folder


def _leave_together(lock: contextlib.ExitStack) -> None:
    """A script may call `train` again at once, and no rank may then find the folder still locked by rank 0."""
    lock.close()
    dist.barrier()
