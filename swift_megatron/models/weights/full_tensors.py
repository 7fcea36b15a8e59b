"""Gathers weight shards into full tensors, a bucket at a time, so that no rank ever holds the model."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.models.files.conversions import Conversion, Renamed
from swift_megatron.models.files.tensor_files import TensorInfo, write_tensors
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.weights.weight_table import WeightShard
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.topology import Topology
from swift_megatron.utils.buckets import plan_buckets, round_up

BUCKET_BYTES = 128 << 20
# Where a tensor may start in a bucket, so that its bytes can be viewed in any dtype.
_ALIGNMENT = 16

ShardValues = Callable[[WeightShard], Tensor]


class _FullTensor(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    expert: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded_bytes(self) -> int:
        return round_up(self.nbytes, _ALIGNMENT)


class FullTensorGather:
    """Each data-parallel replica gathers its own copy. The constructor and all methods but `describe` are collective.

    Attributes:
        infos: Each tensor's dtype and shape, in layer order.
    """

    def __init__(
        self, shards: Sequence[WeightShard], topology: Topology, name: Callable[[WeightShard], str] | None = None
    ) -> None:
        self._topology = topology
        self._groups = {False: topology.model_parallel, True: topology.expert_model_parallel}
        self._own: dict[str, list[WeightShard]] = defaultdict(list)
        for shard in shards:
            if not shard.duplicate:
                self._own[name(shard) if name else shard.name].append(shard)
        declared = [
            _FullTensor(key, shard.parameter.dtype, shard.shape, shard.expert)
            for key, (shard, *_) in self._own.items()
            if (topology.expert_dp if shard.expert else topology.dp_cp).rank() == 0
        ]
        found = {full.name: full for fulls in gather_objects(declared) for full in fulls}
        self._fulls = {key: found[key] for key in sorted(found, key=_layer_order)}
        self.infos = {key: (full.dtype, full.shape) for key, full in self._fulls.items()}

    def describe(self) -> list[TensorInfo]:
        return [(key, *info) for key, info in self.infos.items()]

    def gather(self, name: str) -> Tensor:
        ((_, tensor),) = self._gather([self._fulls[name]], self._values)
        return tensor

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor, in the order of `describe`. Each has memory of its own, so a caller may keep or change it."""
        return self.stream_of(self._values)

    def stream_of(self, values: ShardValues, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """The same for anything that is sharded like the weights, such as their gradients."""
        fulls = [full._replace(dtype=dtype or full.dtype) for full in self._fulls.values()]
        for bucket in plan_buckets(fulls, lambda full: full.padded_bytes, BUCKET_BYTES):
            yield from self._gather(bucket, values)

    def save(self, folder: Path, stem: str = "model") -> None:
        self._write(folder, stem, self.describe(), self.stream())

    def _write(self, folder: Path, stem: str, infos: list[TensorInfo], tensors: Iterator[tuple[str, Tensor]]) -> None:
        if self._topology.is_main:
            folder.mkdir(parents=True, exist_ok=True)
            write_tensors(folder, stem, infos, tensors)
        for _ in tensors:
            pass
        dist.barrier()

    def _values(self, shard: WeightShard) -> Tensor:
        return shard.local

    def _gather(self, bucket: list[_FullTensor], values: ShardValues) -> Iterator[tuple[str, Tensor]]:
        received: dict[str, Tensor] = {}
        for expert, group in self._groups.items():
            fulls = [full for full in bucket if full.expert == expert]
            if fulls and group.size() > 1:
                received |= self._exchange(fulls, values, group)
        for full in bucket:
            if full.name in received:
                # A view that a caller kept would hold on to the whole bucket.
                tensor = received[full.name].clone() if len(received) > 1 else received[full.name]
            else:
                tensor = torch.empty(full.shape, dtype=full.dtype, device=self._topology.device)
                self._fill(tensor, full.name, values)
            yield full.name, tensor

    def _exchange(self, fulls: list[_FullTensor], values: ShardValues, group: dist.ProcessGroup) -> dict[str, Tensor]:
        """Views of one buffer, which one collective completes."""
        sizes = [full.padded_bytes for full in fulls]
        buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._topology.device)
        views = {
            full.name: part[: full.nbytes].view(full.dtype).view(full.shape)
            for full, part in zip(fulls, buffer.split(sizes), strict=True)
        }
        for name, view in views.items():
            self._fill(view, name, values)
        # One rank holds each byte and the rest hold 0, so a sum of integers never carries and keeps every bit.
        dist.all_reduce(buffer.view(torch.int32), group=group)
        return views

    def _fill(self, tensor: Tensor, name: str, values: ShardValues) -> None:
        for shard in self._own.get(name, ()):
            tensor[shard.block] = values(shard)


class ConvertedGather(FullTensorGather):
    """`describe`, `stream` and `save` give the tensors as a file holds them. `conversion` says how it holds each."""

    def __init__(
        self,
        shards: Sequence[WeightShard],
        topology: Topology,
        conversion: Callable[[str], Conversion],
        name: Callable[[WeightShard], str] | None = None,
    ) -> None:
        super().__init__(shards, topology, name)
        self._conversions = list({id(each): each for each in map(conversion, self._fulls)}.values())
        self._fulls = {key: self._fulls[key] for each in self._conversions for key in each.names}

    def describe(self) -> list[TensorInfo]:
        return [info for each in self._conversions for info in each.describe(self.infos)]

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        return self._converted(tensor for _, tensor in super().stream())

    def save(self, folder: Path, stem: str = "model") -> None:
        self._write(folder, stem, self.describe(), self._to_write())

    def _to_write(self) -> Iterator[tuple[str, Tensor]]:
        """Only the rank that writes stacks a layer's experts, and it does so off the device."""
        gathered = super().stream()
        return self._converted(tensor.cpu() for _, tensor in gathered) if self._topology.is_main else gathered

    def _converted(self, tensors: Iterator[Tensor]) -> Iterator[tuple[str, Tensor]]:
        for each in self._conversions:
            yield from each.write(itertools.islice(tensors, len(each.names)))


class MergedWeights(ConvertedGather):
    """A model's tensors as its source stores them, with its adapter added in.

    A rank holds the rows of B and the columns of A that belong to its own shards, so it merges before it sends.
    """

    def __init__(self, model: ShardedModel, only: Mapping[str, Conversion] | None = None) -> None:
        """With `only`, just those tensors, in those forms."""
        self._form, self._dtype = model.source.form, model.dtype
        conversion = self._form.conversion if self._form else lambda name: Renamed(name, name)
        shards = [shard for shard in model.shards if only is None or shard.name in only]
        super().__init__(shards, model.topology, conversion if only is None else only.__getitem__)
        self._factors = {
            part.name: (factors, place) for factors in model.lora_factors for place, part in enumerate(factors.parts)
        }

    def save_beside_shards(self, folder: Path) -> None:
        """With the untrained tensors, so that a model which does not train these still carries them over."""
        tensors = self._to_write()
        if self._form and self._topology.is_main:
            self._form.write(folder, self._dtype, self.describe(), tensors)
        for _ in tensors:
            pass

    def save_with_untrained(self, folder: Path) -> None:
        """All that the source holds, and not only what a sampler needs."""
        infos, tensors = self.describe(), self._to_write()
        if self._form and self._topology.is_main:
            infos += self._form.untrained_infos(self._dtype)
            tensors = itertools.chain(tensors, self._form.untrained_tensors(self._dtype))
        self._write(folder, "model", infos, tensors)

    def _values(self, shard: WeightShard) -> Tensor:
        if shard.name not in self._factors:
            return shard.local
        factors, place = self._factors[shard.name]
        return factors.merged_shard(shard, place)


def _layer_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)
