"""Runs a trainer's steps, and decides when to log, evaluate, save and stop."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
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
from swift_megatron.training.callbacks.events import Events
from swift_megatron.training.early_stopping import lack_of_gain
from swift_megatron.training.health import Health
from swift_megatron.training.loop_state import LoopState
from swift_megatron.training.progress import Progress
from swift_megatron.training.resume import moved_reference_blocks, trainer_record
from swift_megatron.utils.metrics import MetricWindow


@dataclass
class _StepEnd:
    """What has been done since a step's update. Nothing is done twice, however often callbacks ask for it."""

    learning_rate: float
    line: dict[str, float] = field(default_factory=dict)
    evaluated: bool = False
    final: bool = False


class TrainingLoop:
    def __init__(
        self,
        trainer: BaseMegatronTrainer,
        notes: Sequence[str],
        origin: Mapping[str, Any],
        state: Mapping[str, Any],
        events: Events,
    ) -> None:
        """`origin` goes into each checkpoint. `state` is the loop's own part of one, or empty for a new run."""
        self.trainer, self.config, self.origin = trainer, trainer.config, origin
        self.state = replace(LoopState(**state), failure=None)
        self.best = BestCheckpoint(trainer, self.state)
        self.writer = CheckpointWriter(self.config, trainer.folder, trainer.setup.tokenizer, self._announce)
        self.progress = Progress(trainer, notes, line_owed=self.state.unevaluated_lr is not None)
        self.health = Health(trainer, self.state, self.progress.warn)
        self.events, self.due = events, events.due
        self._saves = self.config.save_strategy != "no"
        self._evaluates = trainer.setup.data.val is not None
        self._saved_step = trainer.step
        # The data cursor after the last whole step. An abandoned step has moved the stream's own.
        self._position = trainer.stream.position

    def run(self) -> None:
        with contextlib.closing(self.progress), stop_requests(self.trainer.topology.host) as requested_stop:
            try:
                self.events.train_begin(self.trainer, self.best, self.state.callbacks)
                self._evaluate_at_start()
                if not self._make_up_evaluation():
                    self._train(requested_stop)
            except AbandonedStep as error:
                raise self._stop(error.stop_signal, str(error)) from None
            self._finish_saving()
            if self.state.failure:
                raise RunError(self.state.failure)
            self._stop_if_a_callback_failed()
            if self.trainer.step < self.trainer.total_steps:
                cause = lack_of_gain(self.config, self.state) or f"{self.events.stopped_by} asked for it"
                self.progress.say(
                    f"Stopped early after step {self.trainer.step} of {self.trainer.total_steps}: {cause}."
                )
            if (rollouts := getattr(self.trainer, "rollouts", None)) and (advice := rollouts.advice()):
                self.progress.say(advice)
            if self.best.metric and self._saves:
                self.progress.say(self.best.describe())
            self.events.train_end()
            self._stop_if_a_callback_failed()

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
            self.events.logged(self.progress.write_line(None, evaluated))

    def _make_up_evaluation(self) -> bool:
        """Of a step whose own was broken off before its checkpoint. Returns whether the run ends with it."""
        if self.state.unevaluated_lr is None:
            return False
        end, self.state.unevaluated_lr = _StepEnd(self.state.unevaluated_lr), None
        end.final = self.trainer.step == self.trainer.total_steps
        self.due.should_log, self.due.should_evaluate = True, self._evaluates
        self._carry_out(end)
        if end.final:
            self.state.failure = self.health.final_failure(end.line)
        return end.final

    def _train(self, requested_stop: Callable[[], signal.Signals | None]) -> None:
        trainer = self.trainer
        profiled_step = min(trainer.step + 1, trainer.total_steps - 1) if self.config.profile else None
        while True:
            self.events.step_begin()
            self._stop_if_a_callback_failed()
            end = _StepEnd(self._step(profiled=trainer.step == profiled_step).learning_rate)
            self._end_step(end)
            self._collect(wait=False)
            if end.final:
                return
            self._stop_if_a_callback_failed()
            if cause := self.health.lack_of_rewards(last=False):
                raise self._stop(0, cause)
            if number := requested_stop():
                raise self._stop(number)

    def _end_step(self, end: _StepEnd) -> None:
        """In the order of transformers' Trainer: callbacks see what the flags have scheduled, and may change it."""
        step, config, due = self.trainer.step, self.config, self.due
        last, ended_epoch = step == self.trainer.total_steps, self._ended_epoch()
        by_steps = config.save_strategy == "steps" and (last or step % config.save_steps == 0)
        by_epoch = config.save_strategy == "epoch" and (last or ended_epoch)
        ranking = (by_steps or by_epoch) and self.best.metric is not None
        due.should_log |= last or step == 1 or step % config.logging_steps == 0
        due.should_evaluate |= self._evaluates and (last or ranking or step % config.eval_steps == 0)
        due.should_save |= by_steps
        due.should_training_stop |= last
        end.final = last
        self.events.step_end()
        self._carry_out(end)
        if ended_epoch or end.final:
            due.should_save |= by_epoch
            self.events.epoch_end()
            self._carry_out(end)
        if end.final:
            self.state.failure = self.health.final_failure(end.line)
            if not self.state.failure and self._saved_step != step:
                self.state.failure = self.health.broken_weights()

    def _carry_out(self, end: _StepEnd) -> None:
        """Do what is due, until the callbacks that hear of it ask for no more."""
        due = self.due
        while True:
            if due.should_training_stop and not end.final:
                end.final = due.should_log = True
                due.should_evaluate |= self._evaluates
                due.should_save |= self._saves
            logging, evaluating = due.should_log and not end.line, due.should_evaluate and not end.evaluated
            due.should_log = due.should_evaluate = False
            if logging or evaluating:
                self._log(end, evaluating=evaluating)
                continue
            saving, due.should_save = due.should_save and self._saved_step != self.trainer.step, False
            if not saving:
                return
            if end.final:
                self.state.failure = self.health.final_failure(end.line)
            self._save(end.line)

    def _log(self, end: _StepEnd, *, evaluating: bool) -> None:
        evaluated = None
        if evaluating:
            # A later evaluation can stand in for one that is broken off, unless it is ranked or the last.
            needed = (self.best.metric or end.final) and not end.line
            self.state.unevaluated_lr = end.learning_rate if needed else None
            evaluated, self.state.unevaluated_lr = self._evaluate(), None
        values = self.progress.write_line(None if end.line else end.learning_rate, evaluated)
        end.line |= values
        end.evaluated |= evaluating
        self.events.logged(values)
        if not evaluating:
            return
        # After the callbacks, which compare this evaluation with the best one before it.
        gained = self.best.note_evaluation(values)
        if self._saved_step == self.trainer.step:
            self.best.rank(values)
        self.due.should_save |= gained and self._saves and bool(self.config.early_stop_interval)
        self.due.should_training_stop |= bool(lack_of_gain(self.config, self.state))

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
        self.state.callbacks = self.events.state_dict()
        record: dict[str, Any] = trainer_record(trainer) | {"loop": asdict(self.state), "origin": self.origin}
        record["trainer"]["position"] = self._position
        self.writer.save(trainer.step, trainer.learners, record, moved_reference_blocks(trainer))
        self._saved_step = trainer.step
        if "on_save" in self.events.heard:
            # A callback may read the checkpoint, on any rank.
            self._collect(wait=True)
            dist.barrier()
            self.events.saved()

    def _stop(self, number: int, cause: str = "") -> RunError:
        """Save the last whole step. `number` is the signal that asked for the stop, or 0."""
        step, outcome = self.trainer.step, "Nothing was saved, as --save_strategy is no."
        if self._saves:
            outcome = "That step is saved; run the command again with --resume_from_checkpoint auto." if step else ""
            if step != self._saved_step:
                self._save({})
        self._finish_saving()
        if self.events.failure not in (None, cause):
            cause = f"{cause} {self.events.failure}".strip()
        place = f"after step {step} of {self.trainer.total_steps}."
        if not number:
            return RunError(f"{cause} Stopped {place} {outcome}".strip())
        stop = signal.Signals(number)
        return StoppedError(stop, " ".join(filter(None, [f"Stopped by {stop.name} {place}", cause, outcome])))

    def _stop_if_a_callback_failed(self) -> None:
        if self.events.failure:
            raise self._stop(0, self.events.failure) from self.events.error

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
