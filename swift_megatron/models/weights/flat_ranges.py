"""Where a range of a flattened parameter, such as an optimizer's share of it, lies in the whole tensors."""

import math
from collections.abc import Iterator

from swift_megatron.models.blocks.base import Shape
from swift_megatron.models.weights.weight_table import WeightShard


def shard_boxes(shard: WeightShard, first: int, count: int) -> Iterator[tuple[int, Shape, Shape]]:
    """The part of `shard` within `count` elements of its parameter from `first` on.

    Gives each box's start among those elements, its offset in the whole tensor and its sizes.
    """
    base = shard.rows.start * math.prod(shard.parameter.shape[1:]) if isinstance(shard.rows, slice) else 0
    at, stop = max(first, base), min(first + count, base + shard.local.numel())
    for corner, sizes in boxes(at - base, stop - base, tuple(shard.local.shape)):
        yield at - first, tuple(origin + shift for origin, shift in zip(shard.offset, corner, strict=True)), sizes
        at += math.prod(sizes)


def boxes(start: int, stop: int, shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """A range of a row-major tensor as the corners and sizes of boxes: a row's end, whole rows, and a row's start."""
    width = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, width)
        if rows := 0 if within else (stop - start) // width:
            yield (row, *[0] * len(shape))[: len(shape)], (rows, *shape[1:])[: len(shape)]
            start += rows * width
        else:
            end = min(width, within + stop - start)
            yield from (((row, *corner), (1, *sizes)) for corner, sizes in boxes(within, end, shape[1:]))
            start += end - within
