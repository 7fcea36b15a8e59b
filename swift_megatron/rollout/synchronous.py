"""The source that samples and rewards single-turn episodes when it is asked, while the trainer waits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress

import numpy as np

from swift_megatron.data.stream import SampleStream
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import evaluating
from swift_megatron.rollout.engines.create import check_sampler, create_sampler
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.rollout.episodes import Episode, Group
from swift_megatron.rollout.rewards import RolloutRewards
from swift_megatron.rollout.routed_experts import of_single_turn
from swift_megatron.rollout.sampling_params import sampling_params
from swift_megatron.rollout.source import RolloutSource, TrainerResources
from swift_megatron.tasks.setup import Setup
from swift_megatron.tasks.steps import prompts_per_rollout
from swift_megatron.types import Sample

_TRAINING, _EVALUATION = 0, 1


def seed_of(position: int | None) -> tuple[int, ...]:
    """By the place in the data. Evaluations have none and share a seed, so that a change is the policy's."""
    return (_EVALUATION,) if position is None else (_TRAINING, position)


class SynchronousSource(RolloutSource):
    """Seeds follow from the data's position, so it has no state of its own."""

    def __init__(self, setup: Setup, prompts: SampleStream, total_steps: int) -> None:
        self.setup, self.config, self._prompts = setup, setup.config, prompts
        self.rewards = RolloutRewards(setup, total_steps)
        self.reward_names, self.reward_models = self.rewards.names, self.rewards.models
        self.params = sampling_params(setup)
        self._longest_stored = setup.longest_stored_prompt
        self._weight_version = -1
        self._scored: set[str] | None = None

    @property
    def evaluation_params(self) -> SamplingParams:
        return replace(self.params, temperature=self.config.eval_temperature)

    def check(self) -> None:
        check_sampler(self.setup, self._longest_stored)

    def load(self, trainer: TrainerResources) -> None:
        self._policy, self._stopwatch = trainer.policy, trainer.stopwatch
        self.rewards.load(trainer)
        self.sampler = create_sampler(
            self.setup,
            trainer.policy,
            trainer.folder,
            self._longest_stored,
            lambda: [*trainer.resident(), *self.rewards.loaded],
        )

    def sync(self, weight_version: int) -> None:
        if weight_version != self._weight_version:
            with self._stopwatch.phase("sampling"):
                self._policy.sync_params()
                self.sampler.sync()
            self._weight_version = weight_version

    def next_groups(self) -> list[Group]:
        first = self._sample_next_prompts()
        if not self.config.dynamic_sample:
            return first
        # A group of equal rewards teaches nothing, so replace it with one for a fresh prompt (DAPO).
        useful = [group for group in first if group.std > 0]
        for _ in range(self.config.max_resample_times):
            if len(useful) < len(first):
                useful += [group for group in self._sample_next_prompts() if group.std > 0]
        return useful[: len(first)] if len(useful) >= len(first) else first

    def evaluation_groups(self, prompts: Sequence[Sample]) -> list[Group]:
        return self.sample(prompts, self.config.num_generations_eval, seed_of(None), self.evaluation_params)

    def sample(self, prompts: Sequence[Sample], count: int, seed: Sequence[int], params: SamplingParams) -> list[Group]:
        """`count` rewarded episodes of each prompt."""
        requests = self._requests(prompts, count, seed)
        with self._stopwatch.phase("sampling"), evaluating(self._policy.chunks):
            groups = self.sampler.generate(requests, params)
        groups, version = [[params.cut(each) for each in group] for group in groups], self._weight_version
        with self._stopwatch.phase("rewards"):
            rewards, reported = self.rewards.score(prompts, groups, version)
        episodes = [
            Episode(
                each.tokens,
                np.ones(len(each.tokens), bool),
                each.logprobs,
                version,
                values,
                each.truncated,
                log,
                routed_experts=of_single_turn(each),
            )
            for each, values, log in zip(chain(*groups), rewards, reported, strict=True)
        ]
        return self._grouped(prompts, episodes)

    def take_rewards_with_values(self) -> set[str] | None:
        scored, self._scored = self._scored, None
        return scored

    def close(self) -> None:
        self.sampler.close()

    def _requests(self, prompts: Sequence[Sample], count: int, seed: Sequence[int]) -> list[Request]:
        seeds = np.random.SeedSequence([self.config.seed, *seed]).generate_state(len(prompts)) >> 1
        return [
            Request(sample.prompt, count, int(each), images=sample.images)
            for sample, each in zip(prompts, seeds, strict=True)
        ]

    def _grouped(self, prompts: Sequence[Sample], episodes: Sequence[Episode]) -> list[Group]:
        has_value = np.asarray(~np.isnan([each.rewards for each in episodes]).all(axis=0))
        self._scored = {*(self._scored or ()), *compress(self.reward_names, has_value.tolist())}
        weights, count = self.reward_weights(self.config), len(episodes) // len(prompts)
        return [Group(prompt, episodes[n * count : (n + 1) * count], weights) for n, prompt in enumerate(prompts)]

    def _sample_next_prompts(self) -> list[Group]:
        position = self._prompts.position
        prompts = StepBatch(self._prompts.take(prompts_per_rollout(self.config))).samples
        return self.sample(prompts, self.config.num_generations, seed_of(position), self.params)
