"""LoRA on Megatron's parallel layers. Each Hugging Face module gets its own A and B, as in PEFT, fused or not."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as mappings
from torch import Tensor, nn

from swift_megatron.models.lora.adapter import Adapter, factor_name
from swift_megatron.models.weights.weight_table import FusedPart, Placement, WeightShard
from swift_megatron.ops.grouped_matmul import TokenGroups, grouped_linear

Projection = tuple[FusedPart, ...]
Linear = Callable[[Tensor, Tensor], Tensor]


class LoraFactors(nn.Module):
    """A and B for one projection, stacked like the weights if it has a part in each of several experts.

    Only rank-sized activations cross ranks: the factor on the sharded side is sharded too.
    """

    def __init__(
        self, placement: Placement, parts: Projection, adapter: Adapter, dtype: torch.dtype, sequence_parallel: bool
    ) -> None:
        super().__init__()
        self.placement, self.parts, self.adapter = placement, parts, adapter
        # Experts and the head get their tokens already gathered.
        self.sequence_parallel = sequence_parallel and not placement.expert and placement.split != "vocabulary"
        rows = len(placement.tensor) if placement.split == "vocabulary" else _rows_held(parts[0])
        self.a = nn.Parameter(torch.empty(len(parts) * adapter.rank, placement.tensor.shape[1], dtype=dtype))
        self.b = nn.Parameter(torch.zeros(len(parts) * rows, adapter.rank, dtype=dtype))
        # A factor that every rank holds whole sees only that rank's tokens under SP.
        vars(self.a)["sequence_parallel"] = self.sequence_parallel and placement.split != "columns"
        vars(self.b)["sequence_parallel"] = self.sequence_parallel and placement.split in ("columns", "whole")

    def shards(self) -> Iterator[WeightShard]:
        placement, rank = self.placement, self.adapter.rank
        (rows, columns), column = self.parts[0].shape, placement.first_column
        later_rank = placement.group.rank() > 0
        duplicate_a = later_rank and placement.split != "columns"
        duplicate_b = later_rank and placement.split in ("columns", "whole")
        for place, part in enumerate(self.parts):
            a_rows, held = slice(place * rank, (place + 1) * rank), place * _rows_held(part)
            a, b = (factor_name(part.module, factor) for factor in "AB")
            yield WeightShard(a, (rank, columns), (0, column), self.a, a_rows, duplicate_a, placement.expert)
            for first, count in _row_ranges(part):
                b_rows = slice(held, held + count)
                yield WeightShard(b, (rows, rank), (first, 0), self.b, b_rows, duplicate_b, placement.expert)
                held += count

    def forward(self, inputs: Tensor, linear: Linear = F.linear) -> tuple[Tensor, Tensor]:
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
        low = linear(self._dropped(inputs.to(a.dtype)), a) * self.adapter.scale
        if summed_by_caller or split == "whole":
            return low, b
        exchange = {
            (True, True): mappings.reduce_scatter_to_sequence_parallel_region,
            (True, False): mappings.reduce_from_tensor_model_parallel_region,
            (False, True): mappings.gather_from_sequence_parallel_region,
            (False, False): mappings.copy_to_tensor_model_parallel_region,
        }[split == "columns", self.sequence_parallel]
        return exchange(low, group=group), b

    def _dropped(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.adapter.dropout):
            return inputs
        # TP ranks that see the same inputs must drop the same ones, and ranks that see other inputs must not.
        own_inputs = self.sequence_parallel or self.placement.expert or self.placement.split == "columns"
        with mappings.get_cuda_rng_tracker().fork() if own_inputs else contextlib.nullcontext():
            return F.dropout(inputs, self.adapter.dropout)


def _rows_held(part: FusedPart) -> int:
    return sum(count for _, _, count in part.runs)


def _row_ranges(part: FusedPart) -> list[tuple[int, int]]:
    """The first row in the full tensor and the count of each run, joining those that follow one another there."""
    ranges: list[tuple[int, int]] = []
    for _, first, count in part.runs:
        if ranges and sum(ranges[-1]) == first:
            ranges[-1] = ranges[-1][0], ranges[-1][1] + count
        else:
            ranges.append((first, count))
    return ranges


def attach_lora(
    placement: Placement, adapted: list[Projection], adapter: Adapter, dtype: torch.dtype, sequence_parallel: bool
) -> list[LoraFactors]:
    """Make `placement`'s module add the low-rank update of each of `adapted` to its output."""
    factors = {parts: LoraFactors(placement, parts, adapter, dtype, sequence_parallel) for parts in adapted}
    module: Any = placement.module
    module.lora = nn.ModuleList(factors.values())

    projections = [(parts[0], factors.get(parts)) for parts in placement.projections]

    def updated(output: Tensor, inputs: Tensor, groups: TokenGroups | None = None) -> Tensor:
        linear: Linear = F.linear if groups is None else functools.partial(grouped_linear, groups=groups)
        updates = []
        for part, own in projections:
            # Query, key and value rows alternate, one run for each key-value group.
            shape = (*output.shape[:-1], part.groups, _rows_held(part) // part.groups)
            updates.append(output.new_zeros(shape) if own is None else linear(*own(inputs, linear)).view(shape))
        update = updates[0] if len(updates) == 1 else torch.cat(updates, dim=-1)
        return output + update.flatten(-2).to(output.dtype)

    def widened(_: nn.Module, args: Any, operands: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        # [x, xA'] [W, B]' = xW' + xA'B', so the fused loss needs no logits of its own for the update.
        hidden, weight = operands
        low, b = factors[adapted[0]](hidden)
        return torch.cat([hidden, low.to(hidden.dtype)], dim=1), torch.cat([weight, b.to(weight.dtype)], dim=1)

    if placement.path == "output_layer":
        module.register_forward_hook(widened)
    elif placement.path.endswith("router"):
        gating = module.gating
        module.gating = lambda inputs: updated(gating(inputs), inputs)
    elif isinstance(module, nn.Linear):
        module.register_forward_hook(lambda _, args, output: updated(output, *args))
    else:
        module.register_forward_hook(lambda _, args, output: (updated(output[0], *args), output[1]))
    return list(factors.values())


def keep_bias_gradient(module: Any) -> None:
    """Beside a frozen weight Megatron's own layer gives its bias no gradient, so add the bias outside it."""
    if not isinstance(module, mappings.ColumnParallelLinear) or module.bias is None:
        return
    if module.bias.requires_grad and not module.weight.requires_grad:
        module.skip_bias_add = True
        module.register_forward_hook(lambda _, args, output: (output[0] + output[1], None))
