"""DoRA: each row of W + scale * B A is brought to a trained length, its magnitude."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from swift_megatron.models.lora.adapter import magnitude_name
from swift_megatron.models.lora.factors import Linear, LoraFactors
from swift_megatron.models.weights.weight_table import WeightShard


class DoraFactors(LoraFactors):
    """For no expert and no router. The magnitudes are sharded like the rows of B."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.magnitude = nn.Parameter(self.b.new_zeros(len(self.b)))
        vars(self.magnitude)["sequence_parallel"] = vars(self.b)["sequence_parallel"]
        self.holds_gain = False

    def shards(self) -> Iterator[WeightShard]:
        name = magnitude_name(self.parts[0].module)
        for shard in super().shards():
            yield shard
            if shard.parameter is self.b:
                shape, offset = shard.shape[:1], shard.offset[:1]
                yield WeightShard(name, shape, offset, self.magnitude, shard.rows, shard.duplicate, False)

    @torch.no_grad()
    def loaded(self) -> None:
        norms = self._norms()
        if self.adapter.folder is None:
            self.magnitude.copy_(norms)

    def update(self, inputs: Tensor, outputs: Tensor, bias: Tensor | None, linear: Linear) -> Tensor:
        dropped = self.dropped(inputs)
        # The call comes first, since it completes Megatron's gather of the factors.
        update, gain = F.linear(*self(dropped)), self._gain()
        if self.drops:
            # As in PEFT, all that the adapter changes is computed from the dropped input.
            weight = self._own(self.placement.tensor).flatten(0, 1)
            dropped, by_columns = dropped.to(weight.dtype), self.placement.split == "columns"
            base = (
                self.exchanged(F.linear(dropped, weight)) if by_columns else F.linear(self.exchanged(dropped), weight)
            )
        else:
            base = self._own(outputs, -1).flatten(-2)
            base = base if bias is None else base - self._own(bias).flatten()
        return torch.addcmul(update, base + update, (gain - 1).to(update.dtype))

    def head_operands(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        dropped = self.dropped(hidden)
        (low, b), gain = self(dropped), self._gain()[:, None]
        pairs = [(hidden, weight), (dropped, (gain - 1) * weight)] if self.drops else [(hidden, gain * weight)]
        inputs, weights = zip(*pairs, (low, gain * b), strict=True)
        inputs, weights = (tuple(each.to(weight.dtype) for each in side) for side in (inputs, weights))
        return torch.cat(inputs, dim=1), torch.cat(weights, dim=1)

    def merged(self, weight: Tensor, rows: slice, place: int = 0) -> Tensor:
        return super().merged(weight, rows, place).mul_(self._gain().detach()[rows, None])

    @torch.no_grad()
    def hold_gain(self) -> None:
        """Collective."""
        self._held_gain.copy_(self._gain())
        self.holds_gain = True

    @functools.cached_property
    def _held_gain(self) -> Tensor:
        """It keeps its address, which a sampler's CUDA graphs read."""
        return torch.empty_like(self.magnitude, dtype=torch.float32)

    def _gain(self) -> Tensor:
        """Rounded alike, a new adapter's magnitudes and norms give exactly 1."""
        if self.holds_gain:
            return self._held_gain
        norms = self._norms().to(self.magnitude.dtype).float()
        # The rows that pad a vocabulary are zeros.
        return self.magnitude.float() / torch.where(norms > 0, norms, 1)

    @torch.no_grad()
    def _norms(self) -> Tensor:
        """Of the rows of W + scale * B A, which is never formed. As in the paper, they get no gradient."""
        weight, a, b = self._own(self.placement.tensor), self.a.float(), self.b.float() * self.spec.scale
        along_a = (weight @ self.a.to(weight.dtype).t()).flatten(0, 1).float()
        squares = self._squares_of_weight + (b * torch.addmm(along_a, b, a @ a.t(), beta=2)).sum(1)
        if self.placement.split == "columns" and self.placement.group.size() > 1:
            dist.all_reduce(squares, group=self.placement.group)
        return squares.clamp_(min=0).sqrt_()

    @functools.cached_property
    def _squares_of_weight(self) -> Tensor:
        weight = self._own(self.placement.tensor)
        return torch.linalg.vector_norm(weight, dim=-1, dtype=torch.float32).flatten().square()

    def _own(self, fused: Tensor, axis: int = 0) -> Tensor:
        """This projection's rows of a fused tensor, with their axis as [groups, rows in a group]."""
        groups, parts = self.parts[0].groups, self.placement.parts
        first = sum(part.rows for part in parts[: parts.index(self.parts[0])]) // groups
        return fused.unflatten(axis, (groups, -1)).narrow(axis % fused.dim() + 1, first, len(self.b) // groups)


@contextlib.contextmanager
def holding_gains(factors: Sequence[LoraFactors]) -> Iterator[None]:
    """Collective. For sampling, in which no weight changes: the norms are taken once, not for each token."""
    newly_held = [each for each in factors if isinstance(each, DoraFactors) and not each.holds_gain]
    for each in newly_held:
        each.hold_gain()
    try:
        yield
    finally:
        for each in newly_held:
            each.holds_gain = False
