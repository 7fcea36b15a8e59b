"""Where each run of a Megatron parameter's local rows lies in a whole Hugging Face tensor.

That serves both directions: loading, saving, checkpoints and rollout sync all move the same pieces.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor, nn

from swift_megatron.models.gpt import PackedGPT
from swift_megatron.models.inventory import MODULE_PATH, TABLE, Split, hf_names
from swift_megatron.parallel.topology import Topology


@dataclass(frozen=True, eq=False)
class Piece:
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


@dataclass(frozen=True, eq=False)
class Placement:
    """A Megatron module with weights, and what it holds of which Hugging Face modules."""

    path: str
    module: nn.Module
    weight: nn.Parameter
    split: Split
    parts: tuple[Part, ...]
    group: dist.ProcessGroup
    expert: bool
    tied_copy: bool

    @property
    def columns(self) -> tuple[int, int]:
        """The whole weight's number of columns, and the first one that this rank holds."""
        width = self.weight.shape[-1]
        return (width * self.group.size(), width * self.group.rank()) if self.split == "columns" else (width, 0)

    def pieces(self) -> Iterator[Piece]:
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
                    yield Piece(name, (part.rows, *columns), (whole, *column), parameter, rows, duplicate, self.expert)


def placements(chunk: PackedGPT, topology: Topology) -> list[Placement]:
    """Call before adapters are attached: every module that holds a weight must be in the table."""
    architecture, found = chunk.architecture, []
    for path, module in chunk.named_modules():
        weight = next(module.parameters(recurse=False), None)
        if weight is None:
            continue
        match = MODULE_PATH.fullmatch(path)
        assert match is not None
        layer, key, expert, linear = match.groups()
        key += linear or ""
        numbers = []
        if layer is not None:
            owner = chunk.decoder.layers[int(layer)]
            numbers.append(owner.layer_number - 1)
            if expert is not None:
                numbers.append(owner.mlp.local_expert_indices[int(expert)])
        tied_copy = key == "output_layer" and architecture.tied
        names = hf_names(architecture, "embedding.word_embeddings" if tied_copy else key, *numbers)
        split = "whole" if names == ["score"] else TABLE[key][1]
        group = topology.tp if expert is None else topology.etp
        parts = _parts(names, split, len(weight), chunk, group)
        found.append(Placement(path, module, weight, split, parts, group, expert is not None, tied_copy))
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
        groups = architecture.kv_groups // group.size()
        sizes = [architecture.head_dim * heads for heads in (architecture.heads // architecture.kv_groups, 1, 1)]
    return tuple(
        Part(
            name,
            size * groups * group.size(),
            tuple((at * sum(sizes) + sum(sizes[:index]), (rank * groups + at) * size, size) for at in range(groups)),
        )
        for index, (name, size) in enumerate(zip(names, sizes, strict=True))
    )


def mark_sharding(piece: Piece) -> None:
    """Tell Megatron which group sums a parameter's gradient, and on which ranks it counts towards the norm.

    Megatron sets these marks only when it initialises weights itself, and treats experts as dense when EP is 1.
    """
    marks = vars(piece.parameter)
    marks["allreduce"] = not piece.expert
    marks["tensor_model_parallel"] = True
    marks["shared"] = piece.duplicate
