"""The training loop's own part of a checkpoint."""

from dataclasses import dataclass
from typing import Any


@dataclass
class LoopState:
    """Attributes:
    skipped_in_a_row: Leaves out the steps in which fp16 only lowered its loss scale; `skipped` counts them all.
    unscored_in_a_row: Steps on rollouts to which no reward gave a number.
    sound_step: The latest step whose weights went on to give a finite gradient.
    failure: Why a run that reached its last step is no success.
    epochs: Epochs finished.
    best_step: The checkpoint with the best value of `best_metric`.
    best_evaluated_step: The step with its best value, whether that step was saved or not.
    unevaluated_lr: The learning rate for the step's log line, if a stop broke off the step's evaluation.
    callbacks: transformers' `log_history` and the callbacks' own state.
    """

    skipped_in_a_row: int = 0
    skipped: int = 0
    unscored_in_a_row: int = 0
    sound_step: int = 0
    failure: str | None = None
    epochs: int = 0
    best_metric: str | None = None
    best_value: float | None = None
    best_step: int | None = None
    best_evaluated_value: float | None = None
    best_evaluated_step: int | None = None
    evaluations_without_gain: int = 0
    unevaluated_lr: float | None = None
    callbacks: dict[str, Any] | None = None
