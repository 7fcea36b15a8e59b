"""Where each run of a Megatron tensor's local rows lies in a full Hugging Face tensor.

That serves both directions: loading, saving, checkpoints and weight sync all move the same shards.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import EllipsisType

import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from swift_megatron.models.blocks.base import Shape, Split, WeightMap
from swift_megatron.models.gpt import PackedGPT
from swift_megatron.parallel.topology import Topology


@dataclass(frozen=True, eq=False)
class WeightShard:
    """Rows of a local parameter or buffer that form one block of a full tensor.

    Attributes:
        name: The full tensor's name.
        shape: Its shape.
        offset: Where the block starts in it.
        rows: Which of `parameter`'s they are; an ellipsis if it has no axis.
        duplicate: Whether a lower tensor-parallel rank or an earlier stage holds the same block.
        expert: Whether the copies of this block are the expert data-parallel group's, not the DP x CP group's.
    """

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    parameter: Tensor
    rows: slice | EllipsisType
    duplicate: bool
    expert: bool

    @property
    def local(self) -> Tensor:
        return self.parameter.data[self.rows]

    @property
    def block(self) -> tuple[slice, ...]:
        """The index of this shard in the full tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.local.shape, strict=True))


@dataclass(frozen=True)
class FusedPart:
    """One Hugging Face tensor's rows in a Megatron tensor, which may fuse several.

    Attributes:
        runs: (first local row, first row in the full tensor, count) of each run that this rank holds, in local order.
        groups: How many turns it takes with the other parts on this rank.
    """

    name: str
    shape: Shape
    runs: tuple[tuple[int, int, int], ...]
    groups: int

    @property
    def rows(self) -> int:
        """How many this rank holds."""
        return sum(count for _, _, count in self.runs)

    @property
    def module(self) -> str:
        """The name of the module whose weight it is. LoRA adapts no other tensor."""
        return self.name.removesuffix(".weight")


@dataclass(frozen=True, eq=False)
class Placement:
    """A parameter or buffer of the Megatron module at `path`, and what it holds of which Hugging Face tensors.

    Attributes:
        stacked: How many experts follow one another in its rows and in `parts`; 1 for any other tensor.
    """

    path: str
    module: nn.Module
    attribute: str
    split: Split
    parts: tuple[FusedPart, ...]
    group: dist.ProcessGroup
    expert: bool
    tied_copy: bool
    stacked: int

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.attribute)
        return tensor

    @property
    def projections(self) -> list[tuple[FusedPart, ...]]:
        """For each fused projection, such as gate and up, its part in every expert."""
        count = len(self.parts) // self.stacked
        return [self.parts[first::count] for first in range(count)]

    @property
    def first_column(self) -> int:
        return self.tensor.shape[1] * self.group.rank() if self.split == "columns" else 0

    def shards(self) -> Iterator[WeightShard]:
        duplicate = self.tied_copy or (self.split == "whole" and self.group.rank() > 0)
        for part in self.parts:
            for local, first, count in part.runs:
                offset = (first, self.first_column, *[0] * len(part.shape))[: len(part.shape)]
                rows = slice(local, local + count) if part.shape else ...
                yield WeightShard(part.name, part.shape, offset, self.tensor, rows, duplicate, self.expert)


def placements(chunk: PackedGPT, topology: Topology) -> list[Placement]:
    """Call before adapters are attached: some block must map each parameter and stored buffer."""
    maps, found = {each.path: each for each in chunk.architecture.weights()}, []
    if tied := chunk.architecture.tied:
        maps["output_layer.weight"] = maps["embedding.word_embeddings.weight"]
    first_layer = chunk.decoder.layers[0].layer_number - 1 if chunk.decoder.layers else 0
    for path, module in chunk.named_modules():
        whole_path = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda index: str(first_layer + int(index[0])), path)
        for attribute, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not tensor.numel() or attribute in module._non_persistent_buffers_set:
                continue
            mapped = maps[f"{whole_path}.{attribute}"]
            expert, stacked = bool(mapped.experts), mapped.experts // topology.layout.ep or 1
            group = topology.etp if expert else topology.tp
            first = stacked * parallel_state.get_expert_model_parallel_rank()
            parts = _parts(mapped, range(first, first + stacked), group)
            tied_copy = tied and path == "output_layer"
            found.append(Placement(path, module, attribute, mapped.split, parts, group, expert, tied_copy, stacked))
    return found


def _parts(mapped: WeightMap, experts: range, group: dist.ProcessGroup) -> tuple[FusedPart, ...]:
    rank, ranks = (group.rank(), group.size()) if mapped.split in ("rows", "vocabulary") else (0, 1)
    groups = mapped.groups // ranks or 1
    shapes: dict[str, Shape] = {}
    sections: list[tuple[str, int, int]] = []
    for expert in experts:
        for place, (name, shape) in enumerate(mapped.shapes_of(expert).items()):
            shapes[name] = shape
            totals = mapped.sections if mapped.sections and place == 0 else shape[:1] or (1,)
            sections += [(name, sum(totals[:at]), total) for at, total in enumerate(totals)]
    runs: dict[str, list[tuple[int, int, int]]] = {name: [] for name in shapes}
    local = 0
    for turn in range(rank * groups, (rank + 1) * groups):
        for name, start, total in sections:
            size = -(-total // (groups * ranks))
            # The rows that pad the vocabulary to a multiple of TP belong to no tensor.
            runs[name].append((local, start + turn * size, min(size, total - turn * size)))
            local += size
    return tuple(FusedPart(name, shape, tuple(runs[name]), groups) for name, shape in shapes.items())


def mark_sharding(shard: WeightShard) -> None:
    """Tell Megatron which group sums a parameter's gradient, and on which ranks it counts towards the norm.

    Megatron sets these marks only when it initialises weights itself, and treats experts as dense when EP is 1.
    """
    marks = vars(shard.parameter)
    marks["allreduce"] = not shard.expert
    marks["tensor_model_parallel"] = True
    marks["shared"] = shard.duplicate
