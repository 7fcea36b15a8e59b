"""Gives completions their rewards, from functions and from reward models."""

from collections.abc import Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from swift_megatron.algorithms.advantages import Array
from swift_megatron.config.tasks import REWARDED
from swift_megatron.errors import RunError
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.stop_requests import AbandonedStep, pending_signal
from swift_megatron.rewards.reward_log import Reported, RewardLog
from swift_megatron.rewards.scorer import RewardScorer
from swift_megatron.rewards.watchdog import BrokenOff
from swift_megatron.rollout.reward_models import RewardModel
from swift_megatron.rollout.source import TrainerResources
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import RESPONSE_PREFIX, CompletionOutput, Sample, Tokens, Transcript

T = TypeVar("T")
Scores = tuple[Array, list[Reported]]
# An episode's row need not have a prompt.
_ANY_EPISODE = Transcript([{"role": role, "content": "A turn."} for role in ("user", "assistant")], 1, ())


class RolloutRewards:
    """The constructor checks each reward's parameters against a row's columns, before any weights load.

    Attributes:
        is_muted: While it is set, no reward is asked and every value is missing.
    """

    def __init__(self, setup: Setup, total_steps: int) -> None:
        config, data = setup.config, setup.data
        self._tokenizer, self._total_steps = setup.tokenizer, total_steps
        self.functions = RewardScorer(config, setup.tokenizer, pending_signal)
        self.models = [RewardModel(name, setup) for name in config.reward_model]
        self.is_muted = False
        if config.task_spec.base_task in REWARDED:
            first = [*(rows[0] for rows in setup.stored_prompts), *islice(data.live or (), 1)]
        else:
            first = [rows[0] for rows in setup.stored_prompts[-1:] if config.evaluates_by_generation]
        for sample in first:
            self.functions.check_columns(sample)
            for model in self.models:
                model.sample(sample, _ANY_EPISODE if config.plays_episodes else "A completion.")
        suffixes = [""] if len(self.models) == 1 else [f"_{n + 1}" for n in range(len(self.models))]
        self.names = [*self.functions.names, *(f"reward_model{suffix}" for suffix in suffixes)]

    def load(self, trainer: TrainerResources) -> None:
        self._pipeline = trainer.pipeline
        self.loaded = [trainer.load_model(each.source) for each in self.models]

    def score(self, prompts: Sequence[Sample], groups: Sequence[list[CompletionOutput]], step: int) -> Scores:
        """Collective. [completions, rewards] values, NaN where one is missing, and what was logged about each."""
        own = self.own_share(len(groups)) or range(0)
        scores = self.call(*_flattened([prompts[n] for n in own], [groups[n] for n in own]), step)
        scored = self.gather(scores if isinstance(scores, AbandonedStep) else list(zip(*scores, strict=True)))
        values = np.reshape([each for each, _ in scored], (len(scored), len(self.functions.names)))
        if self.models:
            rows, completions = _flattened(prompts, groups)
            texts = self.texts(rows, [each.tokens for each in completions])
            values = np.concatenate([values, self.from_models(rows, texts)], axis=1)
        return values, [reported for _, reported in scored]

    def texts(self, rows: Sequence[Sample], completions: Sequence[Tokens]) -> list[str]:
        """Single turns as reward models read them."""
        return [
            row.columns.get(RESPONSE_PREFIX, "") + self._tokenizer.decode(tokens, skip_special_tokens=True)
            for row, tokens in zip(rows, completions, strict=True)
        ]

    def own_share(self, groups: int) -> range | None:
        """One rank of each replica scores whole groups, so a function that is random still has one result."""
        topology = self._pipeline.topology
        rank, ranks = topology.dp.rank(), topology.dp.size()
        return range(groups * rank // ranks, groups * (rank + 1) // ranks) if topology.is_replica_leader else None

    def call(
        self,
        rows: Sequence[Sample],
        completions: Sequence[CompletionOutput],
        step: int,
        transcripts: Sequence[Transcript] = (),
    ) -> Scores | AbandonedStep:
        """The functions' values. A failure is left for `gather` to raise on all ranks, so that they save together."""
        if self.is_muted:
            return np.full((len(rows), len(self.functions.names)), np.nan), RewardLog().rows(len(rows))
        try:
            scores = self.functions.score(
                rows, completions, step=step, total_steps=self._total_steps, transcripts=transcripts
            )
        except BrokenOff as error:
            return AbandonedStep(str(error), error.stop_signal)
        except RunError as error:
            # Ctrl-C also reaches the processes that a reward has started.
            return AbandonedStep(str(error), pending_signal())
        return scores, self.functions.log.rows(len(scores))

    def gather(self, share: list[T] | AbandonedStep) -> list[T]:
        """Collective. The leaders' shares, joined in order."""
        topology = self._pipeline.topology
        shares = dict(filter(None, gather_objects((topology.dp.rank(), share) if topology.is_replica_leader else None)))
        joined: list[T] = []
        for each in (shares[rank] for rank in range(topology.dp.size())):
            if isinstance(each, AbandonedStep):
                raise each
            joined += each
        return joined

    def from_models(self, rows: Sequence[Sample], completions: Sequence[str | Transcript]) -> Array:
        """Collective. [completions, reward models] values."""
        if self.is_muted:
            return np.full((len(rows), len(self.models)), np.nan)
        pairs = zip(self.models, self.loaded, strict=True)
        return np.column_stack([model.score(loaded, self._pipeline, rows, completions) for model, loaded in pairs])


def _flattened(
    prompts: Sequence[Sample], groups: Sequence[list[CompletionOutput]]
) -> tuple[list[Sample], list[CompletionOutput]]:
    rows = [prompt for prompt, group in zip(prompts, groups, strict=True) for _ in group]
    return rows, [each for group in groups for each in group]
