"""How many tokens a run's micro-batches would hold."""

import functools
import itertools
import math
import sys
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.store import sample_length
from swift_megatron.engine.batching.planner import episode_budget
from swift_megatron.models.activations import Load
from swift_megatron.parallel.layout import Layout
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import Image, Sample

_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Workload:
    """Attributes:
    first_rows: The first training rows.
    lengths: Tokens in each training row; when streaming, in each of the first.
    added_to_prompt: Tokens that an episode's first prompt has beyond its row's, such as the tools' schemas.
    scripted_sequences: The turns of the scripted episode if it forked, or else 1.
        streamed: Whether `lengths` are only those of the first rows.
        is_limit: Whether `lengths` are no rows' own, but the most that `max_length` allows.
        validation: How many prompts an evaluation may sample from, and the tokens of the longest.
        usual_in_mix: The mean length under `--interleave_prob`, which repeats some rows and leaves others out.
    """

    first_rows: list[Sample]
    lengths: NDArray[np.int64]
    max_length: int
    added_to_prompt: int = 0
    scripted_sequences: int = 1
    streamed: bool = False
    is_limit: bool = False
    validation: tuple[int, int] = (0, 0)
    usual_in_mix: float | None = None

    @classmethod
    def of(cls, setup: Setup) -> "Workload":
        config, data = setup.config, setup.data
        if not config.dataset:
            # Enough validation prompts to fill the sampler of any replica.
            prompts = sys.maxsize * config.evaluates_by_generation
            return cls([], np.zeros(1, np.int64), data.max_length, validation=(prompts, 0)).at_limit(config)
        rows = list(itertools.islice(data.train or data.live or (), _SAMPLED_ROWS))
        lengths = data.train.lengths if data.train else np.array([sample_length(row) for row in rows])
        validation = len(setup.val_prompts), setup.longest_stored_prompt
        if config.task_spec.online and data.val and config.eval_iters:
            validation = len(data.val), int(data.val.lengths.max())
        mixed = float(lengths[data.mix.epoch(0, None)].mean()) if data.mix else None
        return cls(rows, lengths, data.max_length, streamed=not data.train, validation=validation, usual_in_mix=mixed)

    def at_limit(self, config: TrainConfig) -> "Workload":
        """The limit holds for a prompt with one answer, so a pair with a short prompt has twice its tokens."""
        lengths = np.full_like(self.lengths, self.max_length * _sequences_of_a_row(config))
        validation = self.validation[0], self.max_length
        return replace(
            self, lengths=lengths, added_to_prompt=0, is_limit=True, validation=validation, usual_in_mix=None
        )

    @functools.cached_property
    def longest_row(self) -> int:
        return int(self.lengths.max())

    @functools.cached_property
    def usual_row(self) -> float:
        return self.usual_in_mix or float(self.lengths.mean())

    def images(self) -> list[Image]:
        """Of the first rows."""
        return [image for row in self.first_rows for image in row.images]

    def longest_prompt(self) -> int:
        """Of a first turn."""
        return self.longest_row + self.added_to_prompt

    def longest_sequence(self, config: TrainConfig) -> int:
        """A prompt with all that is sampled or observed behind it."""
        grows = config.plays_episodes and config.completion_length_limit_scope == "per_round" and config.max_turns != 1
        return (self.max_length if grows else self.longest_prompt()) + config.max_completion_length

    def engine_context(self, config: TrainConfig) -> int:
        """The longest sequence that a run prepares vLLM for. It cannot know a stream's rows or an episode's growth."""
        grows = (self.streamed and config.student_samples) or config.plays_episodes
        stored = max(self.longest_row * config.task_spec.online, self.validation[1])
        return (self.max_length if grows else stored) + config.max_completion_length

    def longest_trained(self, config: TrainConfig) -> int:
        """Of a task that samples only to evaluate: the row or pack that a run keeps room for beside vLLM."""
        if config.task_spec.online:
            return 0
        longest = self.max_length * _sequences_of_a_row(config) if self.streamed else self.longest_row
        return max(longest, config.packing_length or self.max_length) if config.packing else longest

    def usual_sequence(self, config: TrainConfig) -> float:
        """The tokens up to the end of one answer."""
        if config.student_samples or config.seq_kd:
            return self.usual_row + self.longest_sequence(config) - self.longest_row
        return (self.usual_row + self._unshared_tokens) / _sequences_of_a_row(config)

    def load(self, config: TrainConfig, layout: Layout) -> Load:
        """A large micro-batch has the longest row, with usual ones beside it."""
        longest, usual = float(self.longest_row), self.usual_row
        added = 0.0
        if config.student_samples or config.seq_kd:
            added = self.longest_sequence(config) - longest + self._forked_tokens(config)
        elif not config.share_prompts:
            added = self._unshared_tokens
        if config.packing and not config.task_spec.online:
            all_rows = math.inf if self.is_limit or self.streamed or self.usual_in_mix else usual * len(self.lengths)
            pack = max(longest, min(config.packing_length or self.max_length, all_rows))
            longest, usual, added = pack, pack, added * pack / usual
        longest, usual = longest + added, usual + added
        rows = math.ceil(config.global_batch_size / layout.dp)
        budget = config.max_tokens_per_microbatch
        if config.plays_episodes and config.share_prompts:
            budget = budget or episode_budget(config, int(longest))
        if budget:
            tokens = longest + (rows - 1) * usual
            count = math.ceil(tokens / budget)
            return Load(count, max(longest, min(budget, tokens)), tokens / count, self._scored(config))
        size = config.micro_batch_size
        largest, usual = longest + (size - 1) * usual, size * usual
        if config.student_samples and config.share_prompts and not config.reads_dataset_answers:
            # A group's completions are neighbours, and those in one micro-batch read their prompt once.
            group = config.num_generations
            prompts = (size + group - math.gcd(size, group) - 1) // group + 1
            largest, usual = (each - (size - prompts) * self.usual_row for each in (largest, usual))
        return Load(math.ceil(rows / size), largest, usual, self._scored(config))

    def _scored(self, config: TrainConfig) -> float:
        """The share of the tokens that a loss reads. Where that is not known, all may be."""
        return 1 if self.is_limit or config.task_spec.online else self._scored_in_first_rows

    @functools.cached_property
    def _scored_in_first_rows(self) -> float:
        scored = sum(np.count_nonzero(each.weights) for row in self.first_rows for each in row.completions)
        return int(scored) / sum(map(sample_length, self.first_rows))

    @functools.cached_property
    def _unshared_tokens(self) -> float:
        """What a usual row grows by if each of its sequences reads the prompt again."""
        if self.is_limit:
            return 0
        return float(np.mean([_unshared_length(row) - sample_length(row) for row in self.first_rows]))

    def _forked_tokens(self, config: TrainConfig) -> float:
        """What an episode has beside its longest sequence, if it forks at every turn."""
        if self.scripted_sequences == 1:
            return 0
        turns = config.max_turns or self.scripted_sequences
        if not config.share_prompts:
            return (turns - 1) * (self.longest_prompt() + self.longest_sequence(config)) / 2
        per_round = config.completion_length_limit_scope == "per_round"
        return (turns - 1) * config.max_completion_length / (1 if per_round else turns)


def _sequences_of_a_row(config: TrainConfig) -> int:
    return 2 if config.task_spec.sample_kind == "pair" else 1


def _unshared_length(row: Sample) -> int:
    sequences = [tokens for completion in row.completions for tokens, _ in completion.sequences(row.prompt)]
    return sum(map(len, sequences or [row.prompt]))
