"""How many tokens a run's micro-batches would hold."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.store import sample_length
from swift_megatron.data.prepare import PreparedData
from swift_megatron.engine.batching.planner import episode_budget
from swift_megatron.models.activations import Load
from swift_megatron.parallel.layout import Layout
from swift_megatron.types import Image, Sample

_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Workload:
    """Attributes:
    first_rows: The first training rows.
    lengths: Tokens in each training row; when streaming, in each of the first.
    added_to_prompt: Tokens that an episode's first prompt has beyond its row's, such as the tools' schemas.
    scripted_sequences: The turns of the scripted episode if it forked, or else 1.
    """

    first_rows: list[Sample]
    lengths: NDArray[np.int64]
    max_length: int
    added_to_prompt: int = 0
    scripted_sequences: int = 1

    @classmethod
    def of(cls, data: PreparedData) -> "Workload":
        rows = list(itertools.islice(data.train or data.live or (), _SAMPLED_ROWS))
        lengths = data.train.lengths if data.train else np.array([sample_length(row) for row in rows])
        return cls(rows, lengths, data.max_length)

    def images(self) -> list[Image]:
        """Of the first rows."""
        return [image for row in self.first_rows for image in row.images]

    def longest_prompt(self) -> int:
        """Of a first turn."""
        return int(self.lengths.max()) + self.added_to_prompt

    def longest_sequence(self, config: TrainConfig) -> int:
        """A prompt with all that is sampled or observed behind it."""
        grows = config.plays_episodes and config.completion_length_limit_scope == "per_round" and config.max_turns != 1
        return (self.max_length if grows else self.longest_prompt()) + config.max_completion_length

    def load(self, config: TrainConfig, layout: Layout) -> Load:
        """A large micro-batch has the longest row, with usual ones beside it."""
        longest, usual = float(self.lengths.max()), float(self.lengths.mean())
        added = 0.0
        if config.student_samples or config.seq_kd:
            added = self.longest_sequence(config) - longest + self._forked_tokens(config)
        elif not config.share_prompts:
            added = float(np.mean([_unshared_length(row) - sample_length(row) for row in self.first_rows]))
        if config.packing and not config.task_spec.online:
            pack = min(config.packing_length or self.max_length, float(self.lengths.sum()))
            longest, usual, added = pack, pack, added * pack / usual
        longest, usual = longest + added, usual + added
        rows = math.ceil(config.global_batch_size / layout.dp)
        budget = config.max_tokens_per_microbatch
        if config.plays_episodes and config.share_prompts:
            budget = budget or episode_budget(config, int(longest))
        if budget:
            tokens = longest + (rows - 1) * usual
            count = math.ceil(tokens / budget)
            return Load(count, max(longest, min(budget, tokens)), tokens / count)
        size = config.micro_batch_size
        return Load(math.ceil(rows / size), longest + (size - 1) * usual, size * usual)

    def _forked_tokens(self, config: TrainConfig) -> float:
        """What an episode has beside its longest sequence, if it forks at every turn."""
        if self.scripted_sequences == 1:
            return 0
        turns = config.max_turns or self.scripted_sequences
        if not config.share_prompts:
            return (turns - 1) * (self.longest_prompt() + self.longest_sequence(config)) / 2
        per_round = config.completion_length_limit_scope == "per_round"
        return (turns - 1) * config.max_completion_length / (1 if per_round else turns)


def _unshared_length(row: Sample) -> int:
    sequences = [tokens for completion in row.completions for tokens, _ in completion.sequences(row.prompt)]
    return sum(map(len, sequences or [row.prompt]))
