"""What the run in the requested layout leaves for the others: small values in memory, whole tensors on disk."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from torch import Tensor

from swift_megatron.models.files.tensor_files import TensorFiles, TensorInfo, write_tensors
from swift_megatron.rollout.episodes import Episode, Group
from swift_megatron.rollout.source import RolloutSource, TrainerResources
from swift_megatron.types import Sample

Kind = Literal["weights", "gradients"]


@dataclass
class Recording:
    """A role names a trained model: "policy", and for PPO "critic". Only rank 0 has the files.

    Attributes:
        rollouts: Each one's groups, in order.
        plans: For each step, the pack groups in each round of micro-batches that the data-parallel ranks ran together.
        scores: For each step and role, the log-prob or value of every scored token.
        sampler_errors: For each step that began a rollout, how far the sampler's log-probs were off on each turn.
        lines: Each step's metrics.
    """

    folder: Path
    rollouts: list[list[Group]] = field(default_factory=list)
    plans: dict[int, list[list[int]]] = field(default_factory=dict)
    scores: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    sampler_errors: dict[int, dict[str, float]] = field(default_factory=dict)
    lines: list[dict[str, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def write(
        self, kind: Kind, step: int, role: str, infos: Sequence[TensorInfo], tensors: Iterable[tuple[str, Tensor]]
    ) -> None:
        write_tensors(self.folder, f"{kind}-{step}-{role}", infos, tensors)

    def read(self, kind: Kind, step: int, role: str) -> TensorFiles:
        """The trained weights that a step ran with, or their gradients before clipping."""
        return TensorFiles(self.folder, f"{kind}-{step}-{role}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class RecordingSource(RolloutSource):
    """Passes on the rollouts of another source, and keeps them for a `ReplayedSource`."""

    def __init__(
        self, source: RolloutSource, recording: Recording, *, compared_in_groups: bool, needs_rewards: bool
    ) -> None:
        self.reward_names, self._source, self._recording = source.reward_names, source, recording
        self._needs_rewards = needs_rewards
        self._axis = 1 if compared_in_groups else None

    def load(self, trainer: TrainerResources) -> None:
        self._source.load(trainer)

    def sync(self, weight_version: int) -> None:
        self._source.sync(weight_version)

    def next_groups(self) -> list[Group]:
        groups, rollouts = self._source.next_groups(), self._recording.rollouts
        totals = np.ma.masked_invalid([group.totals for group in groups])
        totals[np.array([[bool(each.failure) for each in group.episodes] for group in groups])] = np.ma.masked
        if (
            self._needs_rewards
            and not np.ma.filled(totals.max(axis=self._axis) > totals.min(axis=self._axis), False).any()
        ):
            self._recording.note("Equal rewards leave no gradient to compare, so random rewards replaced them.")
            random, count = np.random.default_rng(len(rollouts)).random, len(self.reward_names)

            def rewarded(episode: Episode) -> Episode:
                return episode if episode.failure else replace(episode, rewards=random(count))

            groups = [replace(group, episodes=list(map(rewarded, group.episodes))) for group in groups]
        rollouts.append(groups)
        return groups

    def evaluation_groups(self, prompts: Sequence[Sample]) -> list[Group]:
        raise NotImplementedError("A verification does not evaluate.")

    def close(self) -> None:
        self._source.close()
