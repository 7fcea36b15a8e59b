"""Runs a trainer's steps, and decides when to log, evaluate, save and stop."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from swift_megatron.checkpoint.writer import CheckpointWriter
from swift_megatron.engine.learner import Update
from swift_megatron.errors import RunError
from swift_megatron.parallel.stop_requests import AbandonedStep, StoppedError, stop_requests
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.training.best_checkpoint import BestCheckpoint
from swift_megatron.training.health import Health
from swift_megatron.training.loop_state import LoopState
from swift_megatron.training.progress import Progress
from swift_megatron.training.resume import moved_reference_blocks, trainer_record
from swift_megatron.utils.metrics import MetricWindow


class TrainingLoop:
    def __init__(
        self,
        trainer: BaseMegatronTrainer,
        notes: Sequence[str],
        origin: Mapping[str, Any],
        state: Mapping[str, Any],
        callbacks: Sequence[Any] = (),
    ) -> None:
        """`origin` goes into each checkpoint. `state` is the loop's own part of one, or empty for a new run."""
        self.trainer, self.config, self.origin = trainer, trainer.config, origin
        self.state = replace(LoopState(**state), failure=None)
        self.best = BestCheckpoint(trainer, self.state)
        self.writer = CheckpointWriter(self.config, trainer.folder, trainer.setup.tokenizer, self._announce)
        self.progress = Progress(trainer, notes)
        self.health = Health(trainer, self.state, self.progress.warn)
        self.callbacks = callbacks
        self._saved_step = trainer.step
        # The data cursor after the last whole step. An abandoned step has moved the stream's own.
        self._position = trainer.stream.position

    def run(self) -> None:
        with contextlib.closing(self.progress), stop_requests(self.trainer.topology.host) as requested_stop:
            try:
                self._evaluate_at_start()
                self._train(requested_stop)
            except AbandonedStep as error:
                raise self._stop(error.stop_signal, str(error)) from None
            self._finish_saving()
            if self.state.failure:
                raise RunError(self.state.failure)
            if (rollouts := getattr(self.trainer, "rollouts", None)) and (advice := rollouts.advice()):
                self.progress.say(advice)
            if self.best.metric and self.config.save_strategy != "no":
                self.progress.say(self.best.describe())

    def _evaluate_at_start(self) -> None:
        logged = self.config.eval_on_start and self.trainer.step == 0
        if self.trainer.setup.data.val is None or not (logged or self.best.in_doubt):
            return
        if self.best.in_doubt:
            self.progress.say(f"Evaluating once, to see that there is an {self.best.metric}")
        evaluated = self._evaluate()
        if self.best.in_doubt:
            self.best.require_in(evaluated)
        if logged:
            self.progress.write_line(None, evaluated)

    def _train(self, requested_stop: Callable[[], signal.Signals | None]) -> None:
        trainer, config = self.trainer, self.config
        profiled_step = min(trainer.step + 1, trainer.total_steps - 1) if config.profile else None
        while trainer.step < trainer.total_steps:
            update = self._step(profiled=trainer.step == profiled_step)
            last = trainer.step == trainer.total_steps
            due = {"steps": trainer.step % config.save_steps == 0, "epoch": self._ended_epoch()}
            saving = config.save_strategy != "no" and (last or due[config.save_strategy])
            ranking = saving and self.best.metric is not None
            evaluating = trainer.setup.data.val is not None and (
                last or ranking or trainer.step % config.eval_steps == 0
            )
            values = {}
            if last or evaluating or trainer.step == 1 or trainer.step % config.logging_steps == 0:
                values = self.progress.write_line(update.learning_rate, self._evaluate() if evaluating else None)
            if last:
                self.state.failure = self.health.final_failure(values)
            if saving:
                self._save(values)
            elif last:
                self.state.failure = self.state.failure or self.health.broken_weights()
            self._collect(wait=False)
            if not last and (cause := self.health.lack_of_rewards(last=False)):
                raise self._stop(0, cause)
            if not last and (number := requested_stop()):
                raise self._stop(number)

    def _step(self, *, profiled: bool) -> Update:
        self.health.before_step()
        start = time.perf_counter()
        with self._profile() if profiled else contextlib.nullcontext():
            update = self.trainer.train_step()
        self._position = self.trainer.stream.position
        self.progress.record_step(update, time.perf_counter() - start)
        self.health.after_step(update)
        self._fail_if(self.health.divergence())
        return update

    def _evaluate(self) -> MetricWindow:
        training_metrics = self.trainer.metrics
        try:
            return self.trainer.evaluate()
        finally:
            self.trainer.metrics = training_metrics

    def _ended_epoch(self) -> bool:
        stream, before = self.trainer.stream, self.state.epochs
        # The cursor passes a rollout's prompts at its first step, but they are trained on until its last.
        if stream.pack_groups_per_epoch and self.trainer.step % getattr(self.trainer, "steps_per_rollout", 1) == 0:
            self.state.epochs = stream.position // stream.pack_groups_per_epoch
        return self.state.epochs > before

    def _save(self, values: Mapping[str, float]) -> None:
        trainer = self.trainer
        self._collect(wait=True)
        if broken := self.health.broken_weights():
            self._fail_if(self.state.failure or broken)
        self.best.rank(values)
        record: dict[str, Any] = trainer_record(trainer) | {"loop": asdict(self.state), "origin": self.origin}
        record["trainer"]["position"] = self._position
        self.writer.save(trainer.step, trainer.learners, record, moved_reference_blocks(trainer))
        self._saved_step = trainer.step

    def _stop(self, number: int, cause: str = "") -> RunError:
        """Save the last whole step. `number` is the signal that asked for the stop, or 0."""
        step, outcome = self.trainer.step, "Nothing was saved, as --save_strategy is no."
        if self.config.save_strategy != "no":
            outcome = "That step is saved; run the command again with --resume_from_checkpoint auto." if step else ""
            if step != self._saved_step:
                self._save({})
        self._finish_saving()
        place = f"after step {step} of {self.trainer.total_steps}."
        if not number:
            return RunError(f"{cause} Stopped {place} {outcome}".strip())
        stop = signal.Signals(number)
        return StoppedError(stop, " ".join(filter(None, [f"Stopped by {stop.name} {place}", cause, outcome])))

    def _fail_if(self, cause: str | None) -> None:
        if cause:
            self._collect(wait=True)
            dist.barrier()
            raise RunError(cause)

    def _collect(self, *, wait: bool, sound_step: int | None = None) -> None:
        self.writer.collect(wait=wait, best=self.state.best_step, sound=sound_step or self.state.sound_step)

    def _finish_saving(self) -> None:
        """No rank may leave earlier: the launcher would end the one that is still writing."""
        # No further step will try the newest weights, so they count as sound unless something speaks against them.
        suspect = self.state.failure or self.state.skipped_in_a_row
        self._collect(wait=True, sound_step=None if suspect else self.trainer.step)
        dist.barrier()

    def _announce(self, folder: Path) -> None:
        self.progress.say(f"Saved {folder}")

    @contextlib.contextmanager
    def _profile(self) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        path = self.trainer.folder / f"trace-rank{dist.get_rank()}.json"
        profiler.export_chrome_trace(str(path))
        self.progress.say(f"Wrote the trace of step {self.trainer.step} to {path}")
