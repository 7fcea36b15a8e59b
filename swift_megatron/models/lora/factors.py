"""LoRA on Megatron's parallel layers. Each Hugging Face module gets its own A and B, as in PEFT, fused or not."""

import contextlib
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as mappings
from torch import Tensor, nn

from swift_megatron.models.lora.adapter import Adapter, factor_name
from swift_megatron.models.lora.targets import FactorSpec
from swift_megatron.models.weights.weight_table import FusedPart, Placement, WeightShard

Projection = tuple[FusedPart, ...]
Linear = Callable[[Tensor, Tensor], Tensor]


class LoraFactors(nn.Module):
    """A and B for one projection, stacked like the weights if it has a part in each of several experts.

    Only rank-sized activations cross ranks: the factor on the sharded side is sharded too.
    """

    def __init__(
        self,
        placement: Placement,
        parts: Projection,
        adapter: Adapter,
        spec: FactorSpec,
        dtype: torch.dtype,
        sequence_parallel: bool,
        a_of: "LoraFactors | None",
    ) -> None:
        """With `a_of`, this projection multiplies by that one's A."""
        super().__init__()
        self.placement, self.parts, self.adapter, self.spec = placement, parts, adapter, spec
        # Experts and the head get their tokens already gathered.
        self.sequence_parallel = sequence_parallel and not placement.expert and placement.split != "vocabulary"
        rows = len(placement.tensor) if placement.split == "vocabulary" else parts[0].rows
        a_shape = len(parts) * spec.rank, placement.tensor.shape[1]
        self.a: nn.Parameter = a_of.a if a_of else nn.Parameter(torch.empty(a_shape, dtype=dtype))
        self.b = nn.Parameter(torch.zeros(len(parts) * rows, spec.rank, dtype=dtype))
        # A factor that every rank holds whole sees only that rank's tokens under SP.
        vars(self.a)["sequence_parallel"] = self.sequence_parallel and placement.split != "columns"
        vars(self.b)["sequence_parallel"] = self.sequence_parallel and placement.split in ("columns", "whole")

    def shards(self) -> Iterator[WeightShard]:
        placement, rank = self.placement, self.spec.rank
        (rows, columns), column = self.parts[0].shape, placement.first_column
        later_rank = placement.group.rank() > 0
        duplicate_a = later_rank and placement.split != "columns"
        duplicate_b = later_rank and placement.split in ("columns", "whole")
        for place, part in enumerate(self.parts):
            a_rows, held = slice(place * rank, (place + 1) * rank), place * part.rows
            a, b = (factor_name(part.module, factor) for factor in "AB")
            if not self.spec.a_of:
                yield WeightShard(a, (rank, columns), (0, column), self.a, a_rows, duplicate_a, placement.expert)
            for first, count in _row_ranges(part):
                b_rows = slice(held, held + count)
                yield WeightShard(b, (rows, rank), (first, 0), self.b, b_rows, duplicate_b, placement.expert)
                held += count

    def loaded(self) -> None:
        """Collective. The weight and the factors have got their values."""

    def forward(self, dropped: Tensor, linear: Linear = F.linear) -> tuple[Tensor, Tensor]:
        """The scaled low-rank activations, and B."""
        split, group = self.placement.split, self.placement.group
        a: Tensor = self.a
        b: Tensor = self.b
        # Experts and the head leave sums over ranks to their callers, so a whole factor's gradient is summed here.
        summed_by_caller = self.placement.expert or split == "vocabulary"
        if summed_by_caller and split == "columns":
            b = mappings.copy_to_tensor_model_parallel_region(b, group=group)
        elif summed_by_caller:
            a = mappings.copy_to_tensor_model_parallel_region(a, group=group)
        low = linear(dropped, a) * self.spec.scale
        return low if summed_by_caller else self.exchanged(low), b

    def update(self, inputs: Tensor, outputs: Tensor, bias: Tensor | None, linear: Linear) -> Tensor:
        """What to add to this projection's part of the module's `outputs`, which include `bias`."""
        return linear(*self(self.dropped(inputs), linear))

    def head_operands(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """[x, xA'] [W, B]' = xW' + xA'B', so the fused loss needs no logits of its own for the update."""
        low, b = self(self.dropped(hidden))
        return torch.cat([hidden, low.to(hidden.dtype)], dim=1), torch.cat([weight, b.to(weight.dtype)], dim=1)

    def merged(self, weight: Tensor, rows: slice, place: int = 0) -> Tensor:
        """Collective. In fp32, some rows of the weight of `parts[place]` with the update. `rows` are theirs in B."""
        a = self.a.detach().unflatten(0, (len(self.parts), -1))[place].float()
        return weight.to(torch.float32, copy=True).addmm_(self.b.detach()[rows].float(), a, alpha=self.spec.scale)

    def merged_shard(self, shard: WeightShard, place: int) -> Tensor:
        """The same for one of the weight's shards."""
        part, row = self.parts[place], shard.offset[0]
        first = place * part.rows + sum(count for _, _, count in part.runs[: [run[1] for run in part.runs].index(row)])
        return self.merged(shard.local, slice(first, first + len(shard.local)), place)

    def exchanged(self, activations: Tensor) -> Tensor:
        """The module's own collective: the one after its matmul if TP splits its columns, or else the one before."""
        if self.placement.split == "whole":
            return activations
        exchange = {
            (True, True): mappings.reduce_scatter_to_sequence_parallel_region,
            (True, False): mappings.reduce_from_tensor_model_parallel_region,
            (False, True): mappings.gather_from_sequence_parallel_region,
            (False, False): mappings.copy_to_tensor_model_parallel_region,
        }[self.placement.split == "columns", self.sequence_parallel]
        return exchange(activations, group=self.placement.group)

    @property
    def drops(self) -> bool:
        return self.training and self.adapter.dropout > 0

    def dropped(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.a.dtype)
        if not self.drops:
            return inputs
        # TP ranks that see the same inputs must drop the same ones, and ranks that see other inputs must not.
        own_inputs = self.sequence_parallel or self.placement.expert or self.placement.split == "columns"
        with mappings.get_cuda_rng_tracker().fork() if own_inputs else contextlib.nullcontext():
            return F.dropout(inputs, self.adapter.dropout)


def _row_ranges(part: FusedPart) -> list[tuple[int, int]]:
    """The first row in the full tensor and the count of each run, joining those that follow one another there."""
    ranges: list[tuple[int, int]] = []
    for _, first, count in part.runs:
        if ranges and sum(ranges[-1]) == first:
            ranges[-1] = ranges[-1][0], ranges[-1][1] + count
        else:
            ranges.append((first, count))
    return ranges
