"""A plugin that hands GRPO finished episodes, so that a step's time is that of its update."""

from collections.abc import Sequence

import numpy as np

from swift_megatron import MegatronGRPOTrainer, register_flag, register_trainer
from swift_megatron.rollout.episodes import Episode, Group
from swift_megatron.rollout.source import RolloutSource
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import Fork, Sample


def look_up(key: str) -> str:
    """A tool, which makes this a multi-turn run. Nothing calls it.

    Args:
        key: Any text.
    """
    return key


class RewrittenEpisodes(RolloutSource):
    """Random ids. Each turn's context has the earlier answers without their reasoning, as under Qwen3's template."""

    def __init__(self, setup: Setup) -> None:
        self.reward_names, self._config = ["random"], setup.config
        self._rng, self._vocabulary, self._version = np.random.default_rng(0), len(setup.tokenizer), 0

    def sync(self, weight_version: int) -> None:
        self._version = weight_version

    def next_groups(self) -> list[Group]:
        # The first step only allocates the optimizer's state.
        system, turns = self._config.episode_shape[:2] if self._version else (8, 1)
        prompt = Sample(0, self._rng.integers(self._vocabulary, size=system, dtype=np.int32))
        return [Group(prompt, [self._episode(system, turns) for _ in range(self._config.num_generations)], [1.0])]

    def evaluation_groups(self, prompts: Sequence[Sample]) -> list[Group]:
        return []

    def _episode(self, system: int, turns: int) -> Episode:
        observation, reasoning, answer = self._config.episode_shape[2:]
        tokens: list[int] = []
        sampled: list[bool] = []
        forks, kept = [], system
        for turn in range(turns):
            rewritten = tokens[-answer:]
            if turn:
                forks.append(Fork(len(tokens), kept))
            tokens += rewritten + self._rng.integers(self._vocabulary, size=observation + reasoning + answer).tolist()
            sampled += [False] * (len(rewritten) + observation) + [True] * (reasoning + answer)
            kept += len(rewritten) + observation
        ids, logprobs = np.array(tokens, np.int32), np.zeros(len(tokens), np.float32)
        return Episode(ids, np.array(sampled), logprobs, self._version, self._rng.random(1), forks=tuple(forks))


class UpdateOnlyTrainer(MegatronGRPOTrainer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.rollouts = RewrittenEpisodes(setup)


register_trainer("grpo", UpdateOnlyTrainer)
register_flag(
    "episode_shape", [], "System tokens, turns, and a turn's observation, reasoning and answer.", type=list[int]
)
