"""Where a trainer gets its episodes. It does not know how, or when, they were sampled and rewarded."""

# ruff: noqa: B027 (a source needs only the two abstract methods)
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.engine.pipeline import Pipeline
from swift_megatron.engine.stopwatch import Stopwatch
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.source import ModelSource
from swift_megatron.rollout.engines.interface import Policy
from swift_megatron.rollout.engines.vllm.colocation import Resident
from swift_megatron.rollout.episodes import Group
from swift_megatron.rollout.reward_models import RewardModel
from swift_megatron.types import Sample
from swift_megatron.utils.metrics import Metric


@dataclass(frozen=True)
class TrainerResources:
    """What a source may use of its trainer. `resident` lists the trainer's models, which vLLM may have offloaded."""

    policy: Policy
    load_model: Callable[[ModelSource], ShardedModel]
    resident: Resident
    pipeline: Pipeline
    stopwatch: Stopwatch
    folder: Path


class RolloutSource(ABC):
    """Every method is collective: all ranks call it alike and get the same groups.

    Attributes:
        reward_names: Each reward's name, in the order of `Episode.rewards`.
    """

    reward_names: list[str]
    reward_models: Sequence[RewardModel] = ()

    def reward_weights(self, config: TrainConfig) -> list[float]:
        """One for each of `reward_names`. An environment's or agent's own reward has 1 unless the flag lists it."""
        return [*config.reward_weights, *[1.0] * (len(self.reward_names) - len(config.reward_weights))]

    def refuse_images(self, model: str) -> None:
        """That model must read the episodes' tokens, and has no tower."""

    def check(self) -> None:
        """Refuse what cannot work, once the ranks have met and before any weights load."""

    def load(self, trainer: TrainerResources) -> None:
        """Start samplers and load reward models."""

    def sync(self, weight_version: int) -> None:
        """Sample from here on with the policy's present weights, which follow that many optimizer steps."""

    @abstractmethod
    def next_groups(self) -> list[Group]:
        """One rollout: `--generation_batch_size` episodes, in groups of `--num_generations`."""

    @abstractmethod
    def evaluation_groups(self, prompts: Sequence[Sample]) -> list[Group]:
        """`--num_generations_eval` episodes of each prompt, at `--eval_temperature`."""

    def policy_groups(self, prompts: Sequence[Sample]) -> list[Group]:
        """The same, sampled by the policy even where the evaluation's loss reads another author's answers."""
        return self.evaluation_groups(prompts)

    def take_rewards_with_values(self) -> set[str] | None:
        """The rewards that gave a number since the last call; None if none was asked."""
        return None

    def take_metrics(self) -> dict[str, Metric]:
        """What it has counted since the last call that its groups do not show."""
        return {}

    def summary(self) -> dict[str, str]:
        """Its own rows in the run's summary."""
        return {}

    def advice(self) -> str | None:
        """On the main rank alone, after the last step: what would make the run faster."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """JSON that a resumed run needs, beside the data's position."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state` is empty in a checkpoint from before there were sources."""

    def abandon(self) -> None:
        """The one method that is not collective: close this rank's environments, because the run has failed."""

    def close(self) -> None:
        """Release samplers."""


class ReplayedSource(RolloutSource):
    """Yields given rollouts in order, to training and evaluation alike. It loads no sampler and no reward model."""

    def __init__(self, reward_names: list[str], rollouts: Sequence[list[Group]]) -> None:
        self.reward_names, self._rollouts, self._position = reward_names, rollouts, 0

    def next_groups(self) -> list[Group]:
        self._position += 1
        return self._rollouts[self._position - 1]

    def evaluation_groups(self, prompts: Sequence[Sample]) -> list[Group]:
        return self.next_groups()

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state["position"]
