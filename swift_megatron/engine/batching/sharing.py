"""Decides what the sequences of some samples share, and which samples should therefore meet in a micro-batch."""

import math
from collections.abc import Sequence

import numpy as np

from swift_megatron.engine.batching.prefix_tree import Branch, PrefixTree, Runs
from swift_megatron.types import Completion, Sample, Tokens

# Attention spends a copy of its keys, or a call, on each branch. Fewer tokens, or a smaller share, do not pay for it.
_FEWEST_SAVED, _LEAST_SAVING = 16, 0.03


class SharedSequences:
    """The sequences of some samples, without their last tokens, which are only ever targets.

    They form a whole prefix tree once one of them forks, or saves enough by it. Until then, only neighbours with one
    prompt share it. More samples never undo that choice, so a pack is no longer than its parts add up to.
    """

    def __init__(self, samples: Sequence[Sample] = ()) -> None:
        self._tree, self._whole_tree = PrefixTree(), False
        self._behind_prompts: list[Branch] = []
        self._prompt: Tokens | None = None
        self._prompt_end = Branch()
        for sample in samples:
            self.add(sample)

    def add(self, sample: Sample) -> None:
        for completion in sample.completions:
            for sequence in _with_routing(_sequences_read(sample, completion), completion):
                prompt = sequence[: len(sample.prompt)]
                if self._prompt is not None and np.array_equal(self._prompt, prompt):
                    plain = self._prompt_end
                else:
                    plain, self._prompt = Branch(), prompt
                    self._prompt_end = Branch(len(self._behind_prompts), len(prompt))
                self._behind_prompts.append(plain)
                saved = self._tree.add(sequence).shared - plain.shared
                self._whole_tree |= bool(completion.forks) or saved >= max(_FEWEST_SAVED, _LEAST_SAVING * len(sequence))

    @property
    def length(self) -> int:
        return sum(map(len, self._tree.sequences)) - sum(branch.shared for branch in self._branches)

    def runs(self) -> Runs:
        return Runs.of([each.astype(np.int32, copy=False) for each in self._tree.sequences], self._branches)

    @property
    def _branches(self) -> list[Branch]:
        return self._tree.branches if self._whole_tree else self._behind_prompts


def runs_of(samples: Sequence[Sample], share_prompts: bool) -> Runs:
    """The tokens that the model reads, with a leaf for each of `Completion.sequences`, in order."""
    if share_prompts:
        return SharedSequences(samples).runs()
    sequences = [read for sample in samples for each in sample.completions for read in _sequences_read(sample, each)]
    return Runs.of(sequences, [Branch()] * len(sequences))


def packed_length(samples: Sequence[Sample], share_prompts: bool) -> int:
    """The most tokens that these samples add to a pack."""
    if share_prompts:
        return SharedSequences(samples).length
    return sum(len(read) for sample in samples for each in sample.completions for read in _sequences_read(sample, each))


def sharing_groups(samples: Sequence[Sample], budget: int, most_samples: float = math.inf) -> list[list[Sample]]:
    """Neighbours of one row or with one prompt as one pack group, as far as `budget` tokens allow.

    A tree is cut only between samples, because a loss may need all of an episode at once.
    """
    groups: list[list[Sample]] = []
    tree = SharedSequences()
    for sample in samples:
        last = groups[-1][-1] if groups and len(groups[-1]) < most_samples else None
        if last and (last.row == sample.row or np.array_equal(last.prompt, sample.prompt)):
            tree.add(sample)
            if tree.length <= budget:
                groups[-1].append(sample)
                continue
        groups.append([sample])
        tree = SharedSequences([sample])
    return groups


def _sequences_read(sample: Sample, completion: Completion) -> list[Tokens]:
    return [sequence[:-1] for sequence, _ in completion.sequences(sample.prompt)]


def _with_routing(sequences: list[Tokens], completion: Completion) -> list[Tokens]:
    """Each id with its experts' digest in the bits above it: copies of a token that were routed apart stay apart."""
    if completion.routing is None:
        return sequences
    digests = completion.along_sequences(completion.routing.digests.astype(np.int64) << 32)
    return [own[:-1] | sequence.astype(np.uint32) for own, sequence in zip(digests, sequences, strict=True)]
