"""Turns played episodes into rewarded ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from swift_megatron.envs.runner import Played
from swift_megatron.parallel.stop_requests import AbandonedStep
from swift_megatron.rollout.episodes import Episode
from swift_megatron.rollout.rewards import RolloutRewards
from swift_megatron.types import CompletionOutput, Sample


class EpisodeRewards:
    """`names` are those of the reward functions, then of the reward models, then of the player's own rewards."""

    def __init__(self, rewards: RolloutRewards, own_names: Sequence[str]) -> None:
        self._rewards, self.names = rewards, list(rewards.names)
        for name in own_names:
            copies = (name if copy == 1 else f"{name}_{copy}" for copy in range(1, len(self.names) + 2))
            self.names.append(next(each for each in copies if each not in self.names))

    def from_functions(self, played: Sequence[Played], weight_version: int) -> list[Episode] | AbandonedStep:
        """On the rank that played them. The reward models' values are NaN so far. No reward sees a dropped episode."""
        episodes = [self.unrewarded(each, weight_version) for each in played]
        sound = {index: each.transcript for index, each in enumerate(episodes) if each.transcript}
        scores = self._rewards.call(
            [played[index].session.sample for index in sound],
            [CompletionOutput(episodes[n].tokens, episodes[n].logprobs, episodes[n].truncated) for n in sound],
            weight_version,
            list(sound.values()),
        )
        if isinstance(scores, AbandonedStep):
            return scores
        for (index, transcript), values, reported in zip(sound.items(), *scores, strict=True):
            episodes[index].rewards[: len(values)] = values
            episodes[index] = replace(episodes[index], reported=reported, transcript=transcript.portable())
        return episodes

    def add_from_models(self, rows: Sequence[Sample], episodes: Sequence[Episode]) -> None:
        """Collective, on the episodes of all replicas."""
        rewards = self._rewards
        sound = {index: each.transcript for index, each in enumerate(episodes) if each.transcript}
        if sound and rewards.models:
            values = rewards.from_models([rows[index] for index in sound], list(sound.values()))
            for index, own in zip(sound, values, strict=True):
                episodes[index].rewards[len(rewards.functions.names) : len(rewards.names)] = own

    def unrewarded(self, played: Played, weight_version: int) -> Episode:
        rewards = np.full(len(self.names), np.nan)
        session, outcome, trajectory = played.session, played.outcome, played.trajectory
        if outcome is None or trajectory is None:
            return Episode.dropped(session.sample, weight_version, rewards, str(played.failure))
        rewards[len(self._rewards.names) :] = outcome.rewards
        return Episode(
            trajectory.tokens,
            trajectory.trained,
            trajectory.logprobs,
            weight_version,
            rewards,
            session.truncated,
            prompt=trajectory.prompt,
            forks=trajectory.forks,
            transcript=played.transcript,
            stats=played.stats,
            routed_experts=trajectory.routed_experts,
            images=session.dialogue.images.added,
        )
