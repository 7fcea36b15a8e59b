"""What a trainer asks of a teacher, wherever that runs."""

# ruff: noqa: B027 (a teacher needs only the abstract methods)
from abc import ABC, abstractmethod
from collections.abc import Sequence

from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.source import ModelSource
from swift_megatron.rollout.source import TrainerResources

# Names of the token values that a teacher attaches.
TEACHER, TOP_IDS, TOP_LOGPROBS = "teacher", "teacher_top_ids", "teacher_top_logprobs"


class Teacher(ABC):
    """The constructor checks the flags and the rows. Every method is collective.

    A teacher reads each sample as `as_teacher_reads` gives it, and scores the same tokens as the student.

    Attributes:
        source: Its files, if it has any here. A resumed run must find them unchanged.
        columns: The dataset's columns that it needs in `Sample.columns`.
        takes_temperature: Without it, `with_logprobs` gives those of temperature 1 whatever it is asked.
    """

    source: ModelSource | None = None
    columns: tuple[str, ...] = ()
    takes_temperature = True

    def check(self) -> None:
        """Refuse what cannot work, once the ranks have met and before any weights load."""

    def load(self, trainer: TrainerResources) -> None:
        """After the policy has loaded, and before the sampler does."""

    @abstractmethod
    def with_logprobs(self, batch: ReplicaBatch, temperature: float) -> ReplicaBatch:
        """Attach the token values `TEACHER`: [tokens] its log-prob of each scored token."""

    def with_top_logprobs(self, batch: ReplicaBatch, k: int) -> ReplicaBatch:
        """Attach `TOP_IDS` and `TOP_LOGPROBS`: [tokens, k] its likeliest tokens in each scored one's place.

        The log-probs are at temperature 1. GKD asks this only of a teacher whose hidden states it cannot have.
        """
        raise NotImplementedError

    @abstractmethod
    def summary(self) -> str:
        """Its row in the run's summary."""

    def resident(self) -> Sequence[ShardedModel]:
        """The models of its own that stay on the device."""
        return ()

    def close(self) -> None:
        """Release connections and the like. Not collective."""
