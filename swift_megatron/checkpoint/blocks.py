"""Where a rank's weights and optimizer state lie in whole tensors with Hugging Face names."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from swift_megatron.models.model import ShardedModel
from swift_megatron.models.weights.weight_table import WeightShard


@dataclass(frozen=True, eq=False)
class Block:
    """`data` is a view of live memory, at `offset` in the whole tensor `key`. Of its copies, one is `written`."""

    key: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor
    written: bool


def weight_blocks(role: str, model: ShardedModel) -> Iterator[Block]:
    """What training changes: every weight, or an adapter's."""
    for shard in model.trainable_shards:
        key = f"{role}/weights/{stored_name(model, shard)}"
        if shard.local.numel():
            yield Block(key, shard.shape, shard.offset, shard.local, writes_copy(model, shard))


def stored_name(model: ShardedModel, shard: WeightShard) -> str:
    return model.peft_name(shard) if model.source.adapter else shard.name


def writes_copy(model: ShardedModel, shard: WeightShard) -> bool:
    """Data-parallel ranks share out the tensors that all of them hold."""
    copies = model.topology.expert_dp if shard.expert else model.topology.dp_cp
    return not shard.duplicate and zlib.crc32(shard.name.encode()) % copies.size() == copies.rank()


def flat_blocks(key: str, shard: WeightShard, flat: Tensor, first: int, written: bool) -> Iterable[Block]:
    """The part of `shard` within `flat`, which has one value for each element of its parameter from `first` on."""
    width = math.prod(shard.parameter.shape[1:])
    base = shard.rows.start * width
    start, stop = max(first, base), min(first + flat.numel(), shard.rows.stop * width)
    dimensions = len(shard.shape)
    for row, column, rows, columns in rectangles(start - base, stop - base, width):
        at = base + row * width + column - first
        offset = tuple(origin + shift for origin, shift in zip(shard.offset, (row, column)[:dimensions], strict=True))
        yield Block(
            key, shard.shape, offset, flat[at : at + rows * columns].view((rows, columns)[:dimensions]), written
        )


def rectangles(start: int, stop: int, width: int) -> Iterator[tuple[int, int, int, int]]:
    """A range of a row-major matrix as (row, column, rows, columns): a row's end, whole rows, and a row's start."""
    while start < stop:
        row, column = divmod(start, width)
        rows = 1 if column else max(1, (stop - start) // width)
        columns = min(width - column, stop - start)
        yield row, column, rows, columns
        start += rows * columns
