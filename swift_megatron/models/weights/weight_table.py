"""Where each run of a Megatron parameter's local rows lies in a whole Hugging Face tensor.

That serves both directions: loading, saving, checkpoints and rollout sync all move the same pieces.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor, nn

from swift_megatron.models.layers.gpt import PackedGPT
from swift_megatron.models.weights.mapping import MODULE_PATH, TABLE, Split, hf_names
from swift_megatron.parallel.topology import Topology


@dataclass(frozen=True, eq=False)
class WeightShard:
    """Rows of a local parameter that form one block of a whole tensor.

    Attributes:
        name: The whole tensor's name.
        shape: Its shape.
        offset: Where the block starts in it.
        duplicate: Whether a lower tensor-parallel rank or an earlier stage holds the same block.
        expert: Whether the copies of this block are the expert data-parallel group's, not the DP x CP group's.
    """

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    parameter: nn.Parameter
    rows: slice
    duplicate: bool
    expert: bool

    @property
    def local(self) -> Tensor:
        return self.parameter.data[self.rows]

    @property
    def block(self) -> tuple[slice, ...]:
        """The index of this piece in the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.local.shape, strict=True))


@dataclass(frozen=True)
class Part:
    """One Hugging Face module's rows in a Megatron module, which may fuse several.

    Attributes:
        rows: How many the whole module has.
        runs: (first local row, first whole row, count) of each run that this rank holds.
    """

    name: str
    rows: int
    runs: tuple[tuple[int, int, int], ...]

    def moved(self, local_rows: int) -> "Part":
        return Part(
            self.name, self.rows, tuple((local + local_rows, whole, count) for local, whole, count in self.runs)
        )


@dataclass(frozen=True, eq=False)
class Placement:
    """A Megatron module with weights, and what it holds of which Hugging Face modules.

    Attributes:
        stacked: How many experts follow one another in its rows and in `parts`; 1 for any other module.
    """

    path: str
    module: nn.Module
    weight: nn.Parameter
    split: Split
    parts: tuple[Part, ...]
    group: dist.ProcessGroup
    expert: bool
    tied_copy: bool
    stacked: int

    @property
    def projections(self) -> list[tuple[Part, ...]]:
        """For each fused projection, such as gate and up, its part in every expert."""
        count = len(self.parts) // self.stacked
        return [self.parts[first::count] for first in range(count)]

    @property
    def columns(self) -> tuple[int, int]:
        """The whole weight's number of columns, and the first one that this rank holds."""
        width = self.weight.shape[-1]
        return (width * self.group.size(), width * self.group.rank()) if self.split == "columns" else (width, 0)

    def shards(self) -> Iterator[WeightShard]:
        duplicate = self.tied_copy or (self.split == "whole" and self.group.rank() > 0)
        bias = getattr(self.module, "bias", None)
        for suffix, parameter in (("weight", self.weight), ("bias", bias)):
            if not isinstance(parameter, nn.Parameter) or not parameter.numel():
                continue
            columns, column = ((size,) * (parameter.dim() - 1) for size in self.columns)
            for part in self.parts:
                for local, whole, count in part.runs:
                    rows = slice(local, local + count)
                    name = f"{part.name}.{suffix}"
                    yield WeightShard(
                        name, (part.rows, *columns), (whole, *column), parameter, rows, duplicate, self.expert
                    )


def placements(chunk: PackedGPT, topology: Topology) -> list[Placement]:
    """Call before adapters are attached: every module that holds a weight must be in the table."""
    architecture, found = chunk.architecture, []
    for path, module in chunk.named_modules():
        weight = next(module.parameters(recurse=False), None)
        if weight is None:
            continue
        match = MODULE_PATH.fullmatch(path)
        assert match is not None
        layer, key, *_ = match.groups()
        owner = None if layer is None else chunk.decoder.layers[int(layer)]
        number = None if owner is None else owner.layer_number - 1
        expert = TABLE[key][0] == "expert"
        tied_copy = key == "output_layer" and architecture.tied
        split = "whole" if hf_names(architecture, key) == ["score"] else TABLE[key][1]
        group = topology.etp if expert else topology.tp
        stacked = owner.mlp.local_expert_indices if owner is not None and expert else [None]
        rows, parts = len(weight) // len(stacked), []
        for place, index in enumerate(stacked):
            names = hf_names(architecture, "embedding.word_embeddings" if tied_copy else key, number, index)
            parts += [part.moved(place * rows) for part in _parts(names, split, rows, chunk, group)]
        found.append(Placement(path, module, weight, split, tuple(parts), group, expert, tied_copy, len(stacked)))
    return found


def _parts(names: list[str], split: Split, rows: int, chunk: PackedGPT, group: dist.ProcessGroup) -> tuple[Part, ...]:
    architecture, rank = chunk.architecture, group.rank()
    if split in ("whole", "columns"):
        return (Part(names[0], rows, ((0, 0, rows),)),)
    if split == "vocabulary":
        # The rows that pad the vocabulary to a multiple of TP belong to no tensor.
        real = min(rows, architecture.vocab_size - rank * rows)
        return (Part(names[0], architecture.vocab_size, ((0, rank * rows, real),)),)
    groups, sizes = 1, [rows // len(names)] * len(names)
    if split == "groups":
        groups = architecture.num_query_groups // group.size()
        sizes = [
            architecture.head_dim * heads
            for heads in (architecture.num_attention_heads // architecture.num_query_groups, 1, 1)
        ]
    return tuple(
        Part(
            name,
            size * groups * group.size(),
            tuple((at * sum(sizes) + sum(sizes[:index]), (rank * groups + at) * size, size) for at in range(groups)),
        )
        for index, (name, size) in enumerate(zip(names, sizes, strict=True))
    )


def mark_sharding(shard: WeightShard) -> None:
    """Tell Megatron which group sums a parameter's gradient, and on which ranks it counts towards the norm.

    Megatron sets these marks only when it initialises weights itself, and treats experts as dense when EP is 1.
    """
    marks = vars(shard.parameter)
    marks["allreduce"] = not shard.expert
    marks["tensor_model_parallel"] = True
    marks["shared"] = shard.duplicate
