"""`--metric_for_best_model`: which checkpoint is the best."""

import math
from collections.abc import Mapping
from pathlib import Path

from swift_megatron.config import TrainConfig
from swift_megatron.config.best_metric import should_rise
from swift_megatron.config.dataset_names import split_key
from swift_megatron.config.wording import unknown_metric_message
from swift_megatron.errors import ConfigError
from swift_megatron.parallel.collectives import reduce_metrics
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.trainers.dataset_metrics import evaluation_values
from swift_megatron.training.loop_state import LoopState
from swift_megatron.utils.metrics import MetricWindow, resolve


def watched_key(config: TrainConfig) -> str | None:
    return config.watched_metric and f"eval_{config.watched_metric.removeprefix('eval_')}"


class BestCheckpoint:
    def __init__(self, trainer: BaseMegatronTrainer, state: LoopState) -> None:
        self._trainer, self._state = trainer, state
        given = trainer.config.watched_metric
        self.metric = watched_key(trainer.config)
        # Without `eval_` and without a dataset's name.
        self._key = split_key((given or "").removeprefix("eval_"), list(trainer.validation.datasets))[1]
        if self.metric != state.best_metric:
            state.best_metric, state.best_value, state.best_step = self.metric, None, None
            state.best_evaluated_value, state.best_evaluated_step, state.evaluations_without_gain = None, None, 0
        if state.best_evaluated_step is None:
            # Earlier releases compared saved steps only.
            state.best_evaluated_value, state.best_evaluated_step = state.best_value, state.best_step

    @property
    def rising(self) -> bool:
        return should_rise(self._key, self._trainer.config.greater_is_better)

    @property
    def evaluated_value(self) -> float | None:
        return self._state.best_evaluated_value

    @property
    def evaluated_step(self) -> int | None:
        return self._state.best_evaluated_step

    @property
    def folder(self) -> Path | None:
        step = self._state.best_step
        return None if step is None else self._trainer.folder / f"checkpoint-{step}"

    @property
    def in_doubt(self) -> bool:
        """Whether only an evaluation can show that the metric exists: flags, rows and plugins all decide that."""
        certain = ["loss"]
        if rewards := self._trainer.eval_reward_names():
            certain += ["reward", "pass@1", f"pass@{self._trainer.config.num_generations_eval}"]
            certain += [f"rewards/{name}/mean" for name in rewards]
        return self.metric is not None and self._key not in certain and self._state.best_step is None

    def require_in(self, evaluated: MetricWindow) -> None:
        """Collective."""
        trainer = self._trainer
        known = evaluation_values(resolve(reduce_metrics(evaluated.state(), trainer.topology.host)), trainer.custom_log)
        if self.metric and self.metric.removeprefix("eval_") not in known:
            raise ConfigError(unknown_metric_message(trainer.config.watched_metric or "", list(known)))

    def rank(self, values: Mapping[str, float]) -> None:
        """Compare the step that is about to be saved, by its log line."""
        state, value = self._state, values.get(self.metric or "", math.nan)
        if self._beats(value, state.best_value):
            state.best_value, state.best_step = value, self._trainer.step

    def note_evaluation(self, values: Mapping[str, float]) -> bool:
        """Whether it is a gain over all earlier ones. An equal value is none, and neither is one that is not finite."""
        state, value = self._state, values.get(self.metric or "", math.nan)
        if gained := self._beats(value, state.best_evaluated_value):
            state.best_evaluated_value, state.best_evaluated_step = value, self._trainer.step
        state.evaluations_without_gain = 0 if gained or not self.metric else state.evaluations_without_gain + 1
        return gained

    def _beats(self, value: float, best: float | None) -> bool:
        return math.isfinite(value) and (best is None or (value > best if self.rising else value < best))

    def describe(self) -> str:
        state = self._state
        if state.best_step is None:
            return f"No checkpoint had a finite {self.metric}, so none is the best."
        return f"Best {self.metric}: {state.best_value:.6g}, at checkpoint-{state.best_step}"
