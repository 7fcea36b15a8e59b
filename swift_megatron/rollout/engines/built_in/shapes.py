"""The sizes of a decode step, and the few of them for which CUDA graphs are captured."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from swift_megatron.utils.buckets import round_up

# Below these sizes a step costs what it takes to read the weights, so a smaller bucket would gain nothing.
FEWEST_ROWS = 8
SHORTEST_LENGTH = 256


class DecodeShape(NamedTuple):
    """`rows` completions are decoded, in a grid of `prompts` by `width`, the most rows that have one prompt."""

    rows: int
    prompts: int
    width: int
    prompt_length: int
    completion_length: int

    def holds(self, other: "DecodeShape") -> bool:
        return all(own >= size for own, size in zip(self, other, strict=True))

    def padded(self, row_multiple: int) -> "DecodeShape":
        return self._replace(rows=round_up(self.rows, row_multiple))

    def with_room_for_longer_prompts(self) -> "DecodeShape":
        return self._replace(prompt_length=graph_prompt_length(self.prompt_length))


def uses_graphs(on_gpu: bool, transformer_impl: str) -> bool:
    return on_gpu and transformer_impl == "local"


def graph_prompt_length(longest: int) -> int:
    """The room for each prompt in a cache that graphs point into, so that few later rollouts outgrow it."""
    return max(SHORTEST_LENGTH, 1 << (longest - 1).bit_length())


def enclosing(shapes: Iterable[DecodeShape]) -> DecodeShape:
    """The smallest shape that holds them all."""
    return DecodeShape(*(max(sizes) for sizes in zip(*shapes, strict=True)))


def grown(capacity: DecodeShape, needed: DecodeShape, most_rows: int) -> DecodeShape:
    """The next capacity of a cache that grows while it is used. Sizes double, so that it seldom does."""
    counts = max(needed.rows, FEWEST_ROWS), needed.prompts, needed.width
    rows, prompts, width = (min(1 << (count - 1).bit_length(), most_rows) for count in counts)
    lengths = graph_prompt_length(needed.prompt_length), graph_prompt_length(needed.completion_length)
    return enclosing([capacity, needed, DecodeShape(rows, prompts, width, *lengths)])


def buckets(capacity: DecodeShape, prompts: int, row_multiple: int) -> list[DecodeShape]:
    """Shapes, largest first, that serve every step of a batch with up to `prompts` prompts in a cache of `capacity`.

    They depend on no length that a rollout happens to have, so the next rollout needs the same ones.
    """
    # An evaluation with small groups may have given the cache more slots than training should read.
    prompts = min(size for size in _ladder(capacity.prompts, 1, 2) if size >= prompts)
    row_counts = dict.fromkeys(round_up(size, row_multiple) for size in _ladder(capacity.rows, FEWEST_ROWS, 2))
    return [
        DecodeShape(rows, min(rows, prompts), min(rows, capacity.width), prompt_length, completion_length)
        for rows, prompt_length, completion_length in itertools.product(
            row_counts,
            _ladder(capacity.prompt_length, SHORTEST_LENGTH, 4),
            _ladder(capacity.completion_length, SHORTEST_LENGTH, 2),
        )
    ]


def smallest_bucket(shape: DecodeShape, among: Sequence[DecodeShape]) -> DecodeShape:
    return next(bucket for bucket in reversed(among) if bucket.holds(shape))


def _ladder(largest: int, smallest: int, ratio: int) -> list[int]:
    sizes = [largest]
    while sizes[-1] > smallest and (size := -(-sizes[-1] // ratio)) >= smallest:
        sizes.append(size)
    return sizes
