"""Where a rank's weights and optimizer state lie in whole tensors with Hugging Face names."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from swift_megatron.models.model import ShardedModel
from swift_megatron.models.weights.weight_table import WeightShard


@dataclass(frozen=True, eq=False)
class TensorBlock:
    """`data` is a view of live memory, at `offset` in the whole tensor `key`. Of its copies, one is `written`."""

    key: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor
    written: bool


def weight_blocks(role: str, model: ShardedModel) -> Iterator[TensorBlock]:
    """What training changes: every weight and buffer, or an adapter's weights."""
    for shard in model.trainable_shards if model.source.adapter else model.shards:
        key = f"{role}/weights/{stored_name(model, shard)}"
        if shard.local.numel():
            yield TensorBlock(key, shard.shape, shard.offset, shard.local, writes_copy(model, shard))


def stored_name(model: ShardedModel, shard: WeightShard) -> str:
    return model.peft_name(shard) if model.source.adapter else shard.name


def writes_copy(model: ShardedModel, shard: WeightShard) -> bool:
    """Data-parallel ranks share out the tensors that all of them hold."""
    copies = model.topology.expert_dp if shard.expert else model.topology.dp_cp
    return not shard.duplicate and zlib.crc32(shard.name.encode()) % copies.size() == copies.rank()


def flat_blocks(key: str, shard: WeightShard, flat: Tensor, first: int, written: bool) -> Iterable[TensorBlock]:
    """The part of `shard` within `flat`, which has one value for each element of its parameter from `first` on."""
    base = shard.rows.start * math.prod(shard.parameter.shape[1:]) if isinstance(shard.rows, slice) else 0
    at, stop = max(first, base), min(first + flat.numel(), base + shard.local.numel())
    for corner, sizes in boxes(at - base, stop - base, tuple(shard.local.shape)):
        offset = tuple(origin + shift for origin, shift in zip(shard.offset, corner, strict=True))
        yield TensorBlock(key, shard.shape, offset, flat[at - first :][: math.prod(sizes)].view(sizes), written)
        at += math.prod(sizes)


def boxes(start: int, stop: int, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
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
