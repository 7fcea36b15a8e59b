"""The training loop's own part of a checkpoint."""

from dataclasses import dataclass


@dataclass
class LoopState:
    """Attributes:
    skipped_in_a_row: Leaves out the steps in which fp16 only lowered its loss scale; `skipped` counts them all.
    unscored_in_a_row: Steps on rollouts to which no reward gave a number.
    sound_step: The latest step whose weights went on to give a finite gradient.
    failure: Why a run that reached its last step is no success.
    epochs: Epochs finished when `--save_strategy epoch` last looked.
    best_step: The checkpoint with the best value of `best_metric`.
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
