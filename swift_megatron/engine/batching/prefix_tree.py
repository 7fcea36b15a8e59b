"""The prefix tree of some sequences, and its nodes as the segments of a pack."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from swift_megatron.ops.packing import Segment
from swift_megatron.types import Tokens, common_prefix_length

_SIGN = 1 << 31


class Branch(NamedTuple):
    """A sequence takes its first `shared` tokens from the earlier sequence `parent`, which added the last of them."""

    parent: int | None = None
    shared: int = 0


class PrefixTree:
    """A trie in which each sequence adds one branch, which holds the tokens that no earlier sequence had."""

    def __init__(self) -> None:
        self.sequences: list[Tokens] = []
        self.branches: list[Branch] = []
        # The sequence that leaves a place with a given token.
        self._exits: dict[tuple[Branch, int], int] = {}

    def add(self, sequence: Tokens) -> Branch:
        branch, own = Branch(), len(self.sequences)
        while (at := branch.shared) < len(sequence):
            following = self._exits.setdefault((branch, int(sequence[at])), own)
            if following == own:
                break
            if not (shared := _shareable(sequence[at:], self.sequences[following][at:])):
                break
            branch = Branch(following, at + shared)
        self.sequences.append(sequence)
        self.branches.append(branch)
        return branch


def _shareable(first: Tokens, second: Tokens) -> int:
    """Their common start, but none of an image that they do not share whole: its tokens may see each other both ways.

    An id is the lower 32 bits of an entry, and negative in an image.
    """
    shared = common_prefix_length(first, second)
    if not (shared and int(first[shared - 1]) & _SIGN):
        return shared
    if not any(shared < len(each) and int(each[shared]) & _SIGN for each in (first, second)):
        return shared
    return int(np.flatnonzero(first[:shared].astype(np.int32) >= 0).max(initial=-1)) + 1


@dataclass(frozen=True)
class Runs:
    """A pack's segments, in depth-first order.

    Attributes:
        tokens: The ids in each segment.
        leaves: The last segment of each sequence. Nothing follows it, so it is empty if the sequence starts another.
    """

    segments: list[Segment]
    tokens: list[Tokens]
    leaves: list[int]

    @classmethod
    def of(cls, sequences: Sequence[Tokens], branches: Sequence[Branch]) -> "Runs":
        forks: list[set[int]] = [set() for _ in sequences]
        for parent, shared in branches:
            if parent is not None:
                forks[parent].add(shared)
        # Each node's tokens and parent, with -1 for none. A parent comes before its children.
        nodes: list[tuple[Tokens, int]] = []
        node_before, leaves = {Branch(): -1}, []
        for index, (sequence, branch) in enumerate(zip(sequences, branches, strict=True)):
            node = node_before[branch]
            for start, stop in pairwise([branch.shared, *sorted(forks[index]), len(sequence)]):
                nodes.append((sequence[start:stop], node))
                node = len(nodes) - 1
                node_before.setdefault(Branch(index, stop), node)
            leaves.append(node)

        runs, places = cls([], [], []), dict[int, int]()
        for node in _largest_subtree_first([parent for _, parent in nodes]):
            tokens, parent = nodes[node]
            places[node] = runs.add(tokens, places.get(parent))
        runs.leaves.extend(places[leaf] for leaf in leaves)
        return runs

    @property
    def length(self) -> int:
        return sum(map(len, self.tokens))

    def add(self, tokens: Tokens, prefix: int | None) -> int:
        self.segments.append(Segment(len(tokens), prefix))
        self.tokens.append(tokens)
        return len(self.segments) - 1


def _largest_subtree_first(parents: list[int]) -> list[int]:
    """In this order, the keys before any node lie in at most log2(nodes) + 1 unbroken runs, however deep it is."""
    children: list[list[int]] = [[] for _ in range(len(parents) + 1)]
    sizes = [1] * (len(parents) + 1)
    for node in reversed(range(len(parents))):
        children[parents[node]].append(node)
        sizes[parents[node]] += sizes[node]
    order, waiting = [], children[-1]
    while waiting:
        order.append(waiting.pop())
        waiting += sorted(children[order[-1]], key=sizes.__getitem__)
    return order
