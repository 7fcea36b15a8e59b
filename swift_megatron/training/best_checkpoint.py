"""`--metric_for_best_model`: which checkpoint is the best."""

import math
from collections.abc import Mapping

from swift_megatron.config.dataset_names import split_key
from swift_megatron.config.wording import unknown_metric_message
from swift_megatron.errors import ConfigError
from swift_megatron.parallel.collectives import reduce_metrics
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.trainers.dataset_metrics import evaluation_values
from swift_megatron.training.loop_state import LoopState
from swift_megatron.utils.metrics import MetricWindow, resolve

_LOWER_IS_BETTER = ("loss", "kl", "ppl", "mae")


class BestCheckpoint:
    def __init__(self, trainer: BaseMegatronTrainer, state: LoopState) -> None:
        self._trainer, self._state = trainer, state
        given = trainer.config.metric_for_best_model
        self.metric = given and f"eval_{given.removeprefix('eval_')}"
        # Without `eval_` and without a dataset's name.
        self._key = split_key((given or "").removeprefix("eval_"), list(trainer.validation.datasets))[1]
        if self.metric != state.best_metric:
            state.best_metric, state.best_value, state.best_step = self.metric, None, None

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
            raise ConfigError(unknown_metric_message(trainer.config.metric_for_best_model or "", list(known)))

    def rank(self, values: Mapping[str, float]) -> None:
        """Compare the step that is about to be saved, by its log line."""
        state = self._state
        if self.metric and math.isfinite(value := values.get(self.metric, math.nan)):
            rising = self._trainer.config.greater_is_better
            if rising is None:
                rising = not (self.metric.endswith(_LOWER_IS_BETTER) or self._key.startswith("loss_"))
            if state.best_value is None or (value > state.best_value if rising else value < state.best_value):
                state.best_value, state.best_step = value, self._trainer.step

    def describe(self) -> str:
        state = self._state
        if state.best_step is None:
            return f"No checkpoint had a finite {self.metric}, so none is the best."
        return f"Best {self.metric}: {state.best_value:.6g}, at checkpoint-{state.best_step}"
