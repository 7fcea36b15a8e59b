"""Runs a trainer's steps, and decides when to log, evaluate, save and stop."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import torch

from swift_megatron.errors import RunError
from swift_megatron.models.export import save_adapter, save_model
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.trainers.progress import Progress


class TrainingLoop:
    def __init__(self, trainer: BaseMegatronTrainer, notes: Sequence[str]) -> None:
        self.trainer, self.config = trainer, trainer.config
        self.progress = Progress(trainer, notes)
        self._skipped_in_a_row = 0

    def run(self) -> None:
        trainer, config = self.trainer, self.config
        profiled_step = min(trainer.step + 1, trainer.total_steps - 1) if config.profile else None
        with contextlib.closing(self.progress):
            while trainer.step < trainer.total_steps:
                start = time.perf_counter()
                with self._profile() if trainer.step == profiled_step else contextlib.nullcontext():
                    update = trainer.train_step()
                self.progress.record_step(update, time.perf_counter() - start)
                self._count_skipped(update.grad_norm is None)
                last = trainer.step == trainer.total_steps
                saving = config.save_strategy != "no" and (last or trainer.step % config.save_steps == 0)
                evaluating = trainer.setup.data.val is not None and (last or trainer.step % config.eval_steps == 0)
                if last or evaluating or trainer.step == 1 or trainer.step % config.logging_steps == 0:
                    self.progress.write_line(update.learning_rate, trainer.evaluate() if evaluating else None)
                if saving:
                    self._save()

    def _save(self) -> None:
        trainer, folder = self.trainer, self.trainer.folder / f"checkpoint-{self.trainer.step}"
        trainer.policy.finish_weights()
        save = save_adapter if trainer.setup.recipe.adapter else save_model
        save(trainer.policy.model, trainer.setup.tokenizer, folder)
        if trainer.setup.recipe.adapter and self.config.merge_lora:
            save_model(trainer.policy.model, trainer.setup.tokenizer, folder.with_name(f"{folder.name}-merged"))
        self.progress.say(f"Saved {folder}")

    def _count_skipped(self, skipped: bool) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if self._skipped_in_a_row >= self.config.max_nonfinite_steps:
            raise RunError(
                f"The gradient was not finite in {self._skipped_in_a_row} steps in a row, up to step "
                f"{self.trainer.step}. Lower --lr, or use --torch_dtype bfloat16 or float32."
            )
        if skipped:
            self.progress.warn(f"Step {self.trainer.step}: the gradient was not finite, so the update was skipped.")

    @contextlib.contextmanager
    def _profile(self) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        path = self.trainer.folder / f"trace-rank{torch.distributed.get_rank()}.json"
        profiler.export_chrome_trace(str(path))
        self.progress.say(f"Wrote the trace of step {self.trainer.step} to {path}")
