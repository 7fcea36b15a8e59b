"""Where a rank's weights and optimizer state lie in whole tensors with Hugging Face names."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from swift_megatron.engine.moving_reference import MovingReference
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.weights.flat_ranges import shard_boxes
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
    """What training changes: an adapter's weights, or every weight and buffer but a tower's frozen ones."""
    if model.source.adapter:
        return _blocks_of(role, model, model.trainable_shards)
    part_of = model.architecture.part_of
    return _blocks_of(
        role, model, (each for each in model.shards if each.parameter.requires_grad or part_of(each.name) == "llm")
    )


def reference_blocks(reference: MovingReference) -> Iterator[TensorBlock]:
    """What `--sync_ref_model` changes."""
    return _blocks_of("reference", reference.model, reference.shards)


def _blocks_of(role: str, model: ShardedModel, shards: Iterable[WeightShard]) -> Iterator[TensorBlock]:
    for shard in shards:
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
    for start, offset, sizes in shard_boxes(shard, first, flat.numel()):
        yield TensorBlock(key, shard.shape, offset, flat[start:][: math.prod(sizes)].view(sizes), written)
