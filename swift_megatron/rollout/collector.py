"""Samples completions for prompts and rewards them. Every rank ends up with the whole rollout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from swift_megatron.algorithms.advantages import centre, total_rewards
from swift_megatron.config.reserved_columns import RESPONSE_PREFIX
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.learner import Learner
from swift_megatron.engine.pipeline import Pipeline, evaluating
from swift_megatron.engine.stopwatch import Stopwatch
from swift_megatron.errors import RunError
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.stop_requests import AbandonedStep, pending_signal
from swift_megatron.rewards.reward_log import Reported
from swift_megatron.rewards.scorer import RewardScorer
from swift_megatron.rewards.watchdog import BrokenOff
from swift_megatron.rollout.engines.create import Resident, check_sampler, create_sampler
from swift_megatron.rollout.engines.interface import Request
from swift_megatron.rollout.metrics import LOGGED
from swift_megatron.rollout.reward_models import RewardModel
from swift_megatron.rollout.sampling_params import sampling_params
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import Completion, CompletionOutput, Sample


@dataclass(frozen=True)
class Group:
    """One prompt and its completions. A reward that is missing is NaN.

    Attributes:
        rewards: [completions, sources] before weighting.
        totals: [completions] their weighted sums.
        reported: What the rewards logged about each completion.
    """

    prompt: Sample
    completions: list[CompletionOutput]
    rewards: NDArray[np.float64]
    totals: NDArray[np.float64]
    reported: Sequence[Reported] = ()

    @property
    def spread(self) -> float:
        """The standard deviation of the totals; a lone completion has none."""
        return centre(self.totals, axis=None)[1].item() if len(self.totals) > 1 else math.nan


class Rollouts:
    """The constructor checks the rewards; `check_sampler` follows once the ranks have met, `load` after the policy."""

    def __init__(self, setup: Setup, total_steps: int) -> None:
        config, data = setup.config, setup.data
        self.setup, self.total_steps = setup, total_steps
        self.functions = RewardScorer(config, setup.tokenizer, pending_signal)
        self.reward_models = [RewardModel(name, setup) for name in config.reward_model]
        stored = [rows for rows in (data.train, data.val) if rows is not None]
        for sample in [*(rows[0] for rows in stored), *islice(data.live or (), 1)]:
            self.functions.check_columns(sample)
            for reward_model in self.reward_models:
                reward_model.sample(sample, "An answer.")
        self._longest_stored = max((int(rows.lengths.max()) for rows in stored), default=0)
        suffixes = [""] if len(self.reward_models) == 1 else [f"_{n + 1}" for n in range(len(self.reward_models))]
        self.names = [*self.functions.names, *(f"reward_model{suffix}" for suffix in suffixes)]
        self.params = sampling_params(setup)
        self._synced_step: int | None = None
        self._scored: set[str] | None = None

    def check_sampler(self) -> None:
        """Refuse what vLLM cannot sample, before any weights load. Collective."""
        check_sampler(self.setup, self._longest_stored)

    def load(
        self,
        policy: Learner,
        load_model: Callable[[ModelSource], ShardedModel],
        pipeline: Pipeline,
        stopwatch: Stopwatch,
        folder: Path,
        resident: Resident,
    ) -> None:
        self.policy, self.pipeline, self.stopwatch = policy, pipeline, stopwatch
        self._models = [load_model(each.source) for each in self.reward_models]
        self.sampler = create_sampler(
            self.setup, policy, folder, self._longest_stored, lambda: [*resident(), *self._models]
        )

    def draw(self, prompts: Sequence[Sample], count: int, step: int, occasion: Sequence[int]) -> list[Group]:
        """`count` completions of each prompt, from the weights after `step` steps. `occasion` seeds the draw."""
        seeds = np.random.SeedSequence([self.setup.config.seed, *occasion]).generate_state(len(prompts)) >> 1
        requests = [Request(sample.prompt, count, int(seed)) for sample, seed in zip(prompts, seeds, strict=True)]
        with self.stopwatch.phase("sampling"), evaluating(self.policy.chunks):
            self.policy.sync_params()
            if self._synced_step != step:
                self.sampler.sync()
                self._synced_step = step
            completions = self.sampler.generate(requests, self.params)
        completions = [[self.params.cut(each) for each in group] for group in completions]
        with self.stopwatch.phase("rewards"):
            repeated = [sample for sample in prompts for _ in range(count)]
            rewards, reported = self._reward(repeated, [each for group in completions for each in group], count, step)
        self._scored = {*(self._scored or ()), *compress(self.names, map(np.any, ~np.isnan(rewards.T)))}
        rewards = rewards.reshape(len(prompts), count, -1)
        totals = total_rewards(rewards, np.array(self.setup.config.reward_weights))
        by_group = [reported[start : start + count] for start in range(0, len(reported), count)]
        return list(map(Group, prompts, completions, rewards, totals, by_group))

    def take_scored(self) -> set[str] | None:
        """The rewards that gave a number since the last call; None if nothing was drawn."""
        scored, self._scored = self._scored, None
        return scored

    def step_batch(self, groups: Sequence[Group]) -> StepBatch:
        """A unit for each completion, with its rewards as values and the sampler's log-probs as token values."""
        step_batch, filtered = StepBatch(), self.setup.config.overlong_filter
        for group in groups:
            spread = group.spread
            logged = group.reported[0].metrics if group.reported else {}
            for each, total, rewards in zip(group.completions, group.totals.tolist(), group.rewards, strict=True):
                values = {f"rewards/{name}": float(value) for name, value in zip(self.names, rewards, strict=True)}
                values |= {"reward": total, "group_std": spread, "truncated": float(each.truncated)}
                values |= {LOGGED + name: value for name, value in logged.items()}
                values["kept"] = float(not (filtered and each.truncated))
                weights = np.ones(len(each.tokens), np.float32)
                answer = Completion(each.tokens, weights, {"sampled": each.logprobs}, values)
                step_batch.append([Sample(group.prompt.row, group.prompt.prompt, (answer,))])
        return step_batch

    def text(self, completion: CompletionOutput) -> str:
        return self.setup.tokenizer.decode(completion.tokens, skip_special_tokens=True)

    def _reward(
        self, prompts: list[Sample], completions: list[CompletionOutput], count: int, step: int
    ) -> tuple[NDArray[np.float64], list[Reported]]:
        topology = self.pipeline.topology
        # One rank of each replica scores whole groups, so a function that is random still has one answer.
        groups, rank, ranks = len(prompts) // count, topology.dp.rank(), topology.dp.size()
        own = slice(groups * rank // ranks * count, groups * (rank + 1) // ranks * count)
        share = (rank, self._score(prompts[own], completions[own], step)) if topology.is_replica_leader else None
        shares = dict(share for share in gather_objects(share) if share is not None)
        scores, reported = [], []
        for outcome in (shares[rank] for rank in range(ranks)):
            if isinstance(outcome, AbandonedStep):
                raise outcome
            scores.append(outcome[0])
            reported += outcome[1]
        columns = [np.concatenate(scores)]
        for reward_model, model in zip(self.reward_models, self._models, strict=True):
            answers = [
                prompt.columns.get(RESPONSE_PREFIX, "") + self.text(each)
                for prompt, each in zip(prompts, completions, strict=True)
            ]
            columns.append(reward_model.score(model, self.pipeline, prompts, answers)[:, None])
        return np.concatenate(columns, axis=1), reported

    def _score(
        self, prompts: list[Sample], completions: list[CompletionOutput], step: int
    ) -> tuple[NDArray[np.float64], list[Reported]] | AbandonedStep:
        """A reward that fails or is broken off is told to all ranks, so that they can save together."""
        try:
            scores = self.functions.score(prompts, completions, step=step, total_steps=self.total_steps)
        except BrokenOff as error:
            return AbandonedStep(str(error), error.stop_signal)
        except RunError as error:
            # Ctrl-C also reaches the processes that a reward has started.
            return AbandonedStep(str(error), pending_signal())
        return scores, self.functions.log.rows(len(completions))
