"""Turns a run's steps into log lines, and shows them on rank 0."""

import resource
import sys
from collections.abc import Sequence

import torch

from swift_megatron.engine.learner import Update
from swift_megatron.errors import ConfigError
from swift_megatron.models.flops import peak_flops
from swift_megatron.parallel.collectives import reduce_metrics
from swift_megatron.reporting.jsonl import EVAL_COMPLETIONS_FILE
from swift_megatron.reporting.run_log import RunLog
from swift_megatron.reporting.terminal import Terminal
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.trainers.dataset_metrics import evaluation_values
from swift_megatron.training.summary import summarise
from swift_megatron.utils.metrics import Metric, MetricWindow, maximum, mean, resolve, total

_EVAL = "eval_"


def _number(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64)


class Progress:
    def __init__(self, trainer: BaseMegatronTrainer, notes: Sequence[str], *, line_owed: bool = False) -> None:
        self.trainer = trainer
        self._main = trainer.topology.is_main
        if self._main:
            self._log = RunLog(
                trainer.config,
                trainer.folder,
                total_steps=trainer.total_steps,
                first_step=trainer.step,
                line_owed=line_owed,
            )
            self._terminal = Terminal()
            rows, warnings = summarise(trainer)
            self._terminal.summary(f"swift_megatron: {trainer.config.task}", rows, [*notes, *warnings])
            self._terminal.start(trainer.total_steps, trainer.step)

    def record_step(self, update: Update, seconds: float) -> None:
        trainer = self.trainer
        metrics = {f"time/{phase}": mean(_number(spent)) for phase, spent in trainer.stopwatch.take().items()}
        metrics |= {
            "step_time": mean(_number(seconds)),
            "tokens_per_second": Metric("mean", _number(trainer.totals.tokens), _number(seconds)),
        }
        if update.grad_norm is None:
            metrics["skipped_steps"] = total(_number(1))
        else:
            metrics["grad_norm"] = mean(_number(update.grad_norm))
        trainer.record(metrics)
        # Every replica adds its work, and rank 0 alone the time.
        work = Metric("mean", _number(trainer.pipeline.take_flops()), _number(seconds * self._main))
        trainer.metrics.add({"flops_per_second": work})
        if trainer.config.share_prompts:
            saved = Metric("mean", _number(trainer.pipeline.tokens_saved), _number(self._main))
            trainer.metrics.add({"tokens_saved": saved})
        if self._main:
            self._terminal.advance(trainer.step)
            if rows := trainer.take_completions():
                self._log.write_completions(trainer.step, rows)

    def write_line(self, learning_rate: float | None, evaluated: MetricWindow | None) -> dict[str, float]:
        """Reduce the window, with any evaluation, in one collective. Every rank gets the line's values."""
        trainer, device = self.trainer, self.trainer.topology.device
        trainer.metrics.add({"memory(GiB)": maximum(_number(_peak_bytes(device) / 2**30))})
        state = trainer.metrics.state()
        state |= {_EVAL + key: value for key, value in evaluated.state().items()} if evaluated else {}
        trainer.metrics = MetricWindow()
        reduced = resolve(reduce_metrics(state, trainer.topology.host))
        values = {key: value for key, value in reduced.items() if not key.startswith(_EVAL)}
        held_out = {key.removeprefix(_EVAL): value for key, value in reduced.items() if key.startswith(_EVAL)}
        if learning_rate is not None:
            values = self._custom_log(values) | {"learning_rate": learning_rate}
        peak = peak_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
        if peak and "flops_per_second" in values:
            values["mfu"] = values["flops_per_second"] / (peak * trainer.topology.layout.world)
        if held_out:
            values |= {_EVAL + key: value for key, value in evaluation_values(held_out, self._custom_log).items()}
        if self._main:
            if evaluated and (rows := trainer.take_eval_completions()):
                self._log.write_completions(trainer.step, rows, EVAL_COMPLETIONS_FILE)
            self._log.write(trainer.step, values)
            self._terminal.show(trainer.step, values, list(trainer.validation.datasets))
        return values

    def _custom_log(self, values: dict[str, float]) -> dict[str, float]:
        line = self.trainer.custom_log(values)
        try:
            return {key: float(value) for key, value in line.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            name = type(self.trainer).__name__
            raise ConfigError(f"{name}.custom_log must return a dict with one number for each key: {error}.") from None

    def say(self, text: str) -> None:
        if self._main:
            self._terminal.say(text)

    def warn(self, text: str) -> None:
        if self._main:
            self._terminal.warn(text)

    def close(self) -> None:
        if self._main:
            self._terminal.close()
            self._log.close()


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
