"""Gives completions their rewards, from functions and from reward models."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from swift_megatron.algorithms.advantages import Array
from swift_megatron.errors import RunError
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.stop_requests import AbandonedStep, pending_signal
from swift_megatron.rewards.reward_log import Reported
from swift_megatron.rewards.scorer import RewardScorer
from swift_megatron.rewards.watchdog import BrokenOff
from swift_megatron.rollout.reward_models import RewardModel
from swift_megatron.rollout.source import TrainerResources
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import RESPONSE_PREFIX, CompletionOutput, Sample

Scores = tuple[Array, list[Reported]]


class RolloutRewards:
    """The constructor checks each reward's parameters against a row's columns, before any weights load."""

    def __init__(self, setup: Setup, total_steps: int) -> None:
        config, data = setup.config, setup.data
        self._tokenizer, self._total_steps = setup.tokenizer, total_steps
        self.functions = RewardScorer(config, setup.tokenizer, pending_signal)
        self.models = [RewardModel(name, setup) for name in config.reward_model]
        for sample in [*(rows[0] for rows in (data.train, data.val) if rows is not None), *islice(data.live or (), 1)]:
            self.functions.check_columns(sample)
            for model in self.models:
                model.sample(sample, "A completion.")
        suffixes = [""] if len(self.models) == 1 else [f"_{n + 1}" for n in range(len(self.models))]
        self.names = [*self.functions.names, *(f"reward_model{suffix}" for suffix in suffixes)]

    def load(self, trainer: TrainerResources) -> None:
        self._pipeline = trainer.pipeline
        self.loaded = [trainer.load_model(each.source) for each in self.models]

    def score(self, prompts: Sequence[Sample], groups: Sequence[list[CompletionOutput]], step: int) -> Scores:
        """Collective. [completions, rewards] values, NaN where one is missing, and what was logged about each."""
        topology = self._pipeline.topology
        # One rank of each replica scores whole groups, so a function that is random still has one result.
        rank, ranks = topology.dp.rank(), topology.dp.size()
        own = slice(len(groups) * rank // ranks, len(groups) * (rank + 1) // ranks)
        share = (rank, self._call(prompts[own], groups[own], step)) if topology.is_replica_leader else None
        shares = dict(share for share in gather_objects(share) if share is not None)
        scores, reported = [], []
        for outcome in (shares[rank] for rank in range(ranks)):
            if isinstance(outcome, AbandonedStep):
                raise outcome
            scores.append(outcome[0])
            reported += outcome[1]
        columns = [np.concatenate(scores)]
        rows, completions = _flattened(prompts, groups)
        for model, loaded in zip(self.models, self.loaded, strict=True):
            texts = [
                row.columns.get(RESPONSE_PREFIX, "") + self._tokenizer.decode(each.tokens, skip_special_tokens=True)
                for row, each in zip(rows, completions, strict=True)
            ]
            columns.append(model.score(loaded, self._pipeline, rows, texts)[:, None])
        return np.concatenate(columns, axis=1), reported

    def _call(
        self, prompts: Sequence[Sample], groups: Sequence[list[CompletionOutput]], step: int
    ) -> Scores | AbandonedStep:
        """A reward that fails or is broken off is told to all ranks, so that they can save together."""
        try:
            scores = self.functions.score(*_flattened(prompts, groups), step=step, total_steps=self._total_steps)
        except BrokenOff as error:
            return AbandonedStep(str(error), error.stop_signal)
        except RunError as error:
            # Ctrl-C also reaches the processes that a reward has started.
            return AbandonedStep(str(error), pending_signal())
        return scores, self.functions.log.rows(len(scores))


def _flattened(
    prompts: Sequence[Sample], groups: Sequence[list[CompletionOutput]]
) -> tuple[list[Sample], list[CompletionOutput]]:
    rows = [prompt for prompt, group in zip(prompts, groups, strict=True) for _ in group]
    return rows, [each for group in groups for each in group]
