"""Runs a trainer's steps, and decides when to log, evaluate, save and stop."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from swift_megatron.engine.checkpoint.writer import CheckpointWriter
from swift_megatron.engine.learner import Update
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.trainers.progress import Progress
from swift_megatron.trainers.resume import Origin, trainer_record
from swift_megatron.trainers.stop import StoppedError, stop_requests

_LOWER_IS_BETTER = ("loss", "kl", "ppl")


@dataclass
class LoopState:
    """Attributes:
    epochs: Epochs finished when `--save_strategy epoch` last looked.
    best_step: The checkpoint with the best value of `best_metric`.
    """

    skipped_in_a_row: int = 0
    epochs: int = 0
    best_metric: str | None = None
    best_value: float | None = None
    best_step: int | None = None


class TrainingLoop:
    def __init__(
        self, trainer: BaseMegatronTrainer, notes: Sequence[str], origin: Origin, state: Mapping[str, Any]
    ) -> None:
        """`state` is the loop's own part of a checkpoint, or empty for a new run."""
        self.trainer, self.config, self.origin = trainer, trainer.config, origin
        self.state = LoopState(**state)
        metric = self.config.metric_for_best_model
        metric = metric and f"eval_{metric.removeprefix('eval_')}"
        if metric != self.state.best_metric:
            self.state.best_metric, self.state.best_value, self.state.best_step = metric, None, None
        self.writer = CheckpointWriter(self.config, trainer.folder, trainer.setup.tokenizer, self._announce)
        self.progress = Progress(trainer, notes)

    def run(self) -> None:
        trainer, config = self.trainer, self.config
        profiled_step = min(trainer.step + 1, trainer.total_steps - 1) if config.profile else None
        with contextlib.closing(self.progress), stop_requests(trainer.topology.device) as requested_stop:
            if config.eval_on_start and trainer.step == 0 and trainer.setup.data.val is not None:
                self.progress.write_line(None, trainer.evaluate())
            while trainer.step < trainer.total_steps:
                update = self._step(profiled=trainer.step == profiled_step)
                last = trainer.step == trainer.total_steps
                due = {"steps": trainer.step % config.save_steps == 0, "epoch": self._ended_epoch()}
                saving = config.save_strategy != "no" and (last or due[config.save_strategy])
                ranking = saving and self.state.best_metric is not None
                evaluating = trainer.setup.data.val is not None and (
                    last or ranking or trainer.step % config.eval_steps == 0
                )
                values = {}
                if last or evaluating or trainer.step == 1 or trainer.step % config.logging_steps == 0:
                    values = self.progress.write_line(update.learning_rate, trainer.evaluate() if evaluating else None)
                if saving:
                    self._save(values)
                if ranking:
                    self._require_best_metric(values)
                self.writer.collect(wait=False)
                if not last and (number := requested_stop()):
                    raise self._stop(number, saved=saving)
            self._finish_saving()
            if (best := self.state.best_step) is not None:
                self.progress.say(f"Best {self.state.best_metric}: {self.state.best_value:.6g}, at checkpoint-{best}")

    def _step(self, *, profiled: bool) -> Update:
        trainer, state = self.trainer, self.state
        scale, start = self._loss_scales(), time.perf_counter()
        with self._profile() if profiled else contextlib.nullcontext():
            update = trainer.train_step()
        self.progress.record_step(update, time.perf_counter() - start)
        if update.grad_norm is not None:
            state.skipped_in_a_row = 0
        elif any(now < before for now, before in zip(self._loss_scales(), scale, strict=True)):
            self.progress.warn(f"Step {trainer.step}: fp16 overflowed, so the update was skipped and the scale halved.")
        else:
            state.skipped_in_a_row += 1
            self.progress.warn(f"Step {trainer.step}: the gradient was not finite, so the update was skipped.")
        if state.skipped_in_a_row >= self.config.max_nonfinite_steps:
            self._finish_saving()
            raise RunError(
                f"The gradient was not finite in {state.skipped_in_a_row} steps in a row, up to step "
                f"{trainer.step}. Lower --lr, or use --torch_dtype bfloat16 or float32."
            )
        return update

    def _loss_scales(self) -> list[float]:
        if self.trainer.setup.dtype != torch.float16:
            return []
        return [float(learner.loss_scale) for learner in self.trainer.learners.values()]

    def _ended_epoch(self) -> bool:
        stream, before = self.trainer.stream, self.state.epochs
        # The cursor passes a rollout's prompts at its first step, but they are trained on until its last.
        if stream.units_per_epoch and self.trainer.step % getattr(self.trainer, "steps_per_rollout", 1) == 0:
            self.state.epochs = stream.position // stream.units_per_epoch
        return self.state.epochs > before

    def _save(self, values: Mapping[str, float]) -> None:
        trainer, state = self.trainer, self.state
        if state.best_metric and math.isfinite(value := values.get(state.best_metric, math.nan)):
            rising = self.config.greater_is_better
            rising = not state.best_metric.endswith(_LOWER_IS_BETTER) if rising is None else rising
            if state.best_value is None or (value > state.best_value if rising else value < state.best_value):
                state.best_value, state.best_step = value, trainer.step
        record = trainer_record(trainer) | {"loop": asdict(state)}
        self.writer.save(
            trainer.step, trainer.learners, lambda: record | {"origin": self.origin.record}, state.best_step
        )

    def _require_best_metric(self, values: Mapping[str, float]) -> None:
        """Only an evaluation shows which metrics there are. The step is saved by now, so the mistake costs none."""
        if self.state.best_metric not in values and self.state.best_step is None:
            self._finish_saving()
            known = ", ".join(key.removeprefix("eval_") for key in values if key.startswith("eval_"))
            raise ConfigError(
                f"--metric_for_best_model {self.config.metric_for_best_model} is not evaluated. Choose from {known}, "
                "and go on with --resume_from_checkpoint auto."
            )

    def _stop(self, number: signal.Signals, *, saved: bool) -> StoppedError:
        outcome = "Nothing was saved, as --save_strategy is no."
        if self.config.save_strategy != "no":
            outcome = "That step is saved; run the command again with --resume_from_checkpoint auto."
            if not saved:
                self._save({})
        self._finish_saving()
        return StoppedError(
            number, f"Stopped by {number.name} after step {self.trainer.step} of {self.trainer.total_steps}. {outcome}"
        )

    def _finish_saving(self) -> None:
        """No rank may leave earlier: the launcher would end the one that is still writing."""
        self.writer.collect(wait=True)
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
