"""What the training loop tells its callbacks, and what they may ask of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from swift_megatron.trainers.base import BaseMegatronTrainer
    from swift_megatron.training.best_checkpoint import BestCheckpoint


@dataclass
class Due:
    """What is still to do at the end of this step, by the names of transformers' `TrainerControl`."""

    should_log: bool = False
    should_evaluate: bool = False
    should_save: bool = False
    should_training_stop: bool = False


class Events:
    """A run without callbacks. In a run with them, each method is collective and leaves the attributes agreed.

    Attributes:
        heard: The events that a callback on any rank overrides.
        stopped_by: The callback that set `should_training_stop`.
        failure: What went wrong in a callback. The loop finishes its step before it acts on that.
        error: The exception behind `failure`, on the rank that raised it.
    """

    heard: frozenset[str] = frozenset()
    stopped_by: str | None = None
    failure: str | None = None
    error: BaseException | None = None

    def __init__(self) -> None:
        self.due = Due()

    def train_begin(self, trainer: "BaseMegatronTrainer", best: "BestCheckpoint", saved: dict[str, Any] | None) -> None:
        """`saved` is from `state_dict`."""

    def step_begin(self) -> None:
        """Also begins an epoch, if none is under way."""

    def step_end(self) -> None: ...

    def logged(self, values: Mapping[str, float]) -> None:
        """A line of `logging.jsonl`, with any evaluation."""

    def saved(self) -> None: ...

    def epoch_end(self) -> None: ...

    def train_end(self) -> None: ...

    def state_dict(self) -> dict[str, Any] | None:
        return None
