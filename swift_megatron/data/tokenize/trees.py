"""Joins the sequences that train one chat's turns into prefix trees, so that their history is computed once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.types import Completion, Fork, Sample, common_prefix_length


def tree_budget(config: TrainConfig, max_length: int) -> int:
    """The most tokens of a tree: it must fit in a pack and in a micro-batch, which else holds rows of `max_length`."""
    pack = (config.packing_length or max_length) if config.packing else None
    return min(filter(None, (pack, config.max_tokens_per_microbatch)), default=max_length)


def as_trees(samples: Sequence[Sample], budget: int) -> list[Sample]:
    """From samples of one completion each, in the order of their turns. A new tree starts where `budget` is full."""
    trees: list[list[tuple[Sample, int]]] = []
    before, size = np.zeros(0, np.int32), 0
    for sample in samples:
        # Only the prompt is shared, as each token has one weight, and the completion's are its own.
        kept = common_prefix_length(before, sample.prompt)
        before = np.concatenate([sample.prompt, sample.completions[0].tokens])
        size += len(before) - kept
        if not trees or size > budget:
            trees.append([])
            size = len(before)
        trees[-1].append((sample, kept))
    return [_joined(tree) for tree in trees]


def _joined(tree: Sequence[tuple[Sample, int]]) -> Sample:
    """Each sample comes with the number of tokens that it keeps of the one before."""
    (first, _), *later = tree
    if not later:
        return first
    tokens, weights, forks = [first.completions[0].tokens], [first.completions[0].weights], []
    length = len(tokens[0])
    for sample, kept in later:
        context, (completion,) = sample.prompt[kept:], sample.completions
        forks.append(Fork(length, kept))
        tokens += [context, completion.tokens]
        weights += [np.zeros(len(context), np.float32), completion.weights]
        length += len(context) + len(completion.tokens)
    return replace(
        first, completions=(Completion(np.concatenate(tokens), np.concatenate(weights), forks=tuple(forks)),)
    )
