"""Tensors that later layers read beside the hidden states, such as keys that several layers share."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor


class Carried:
    """Those of one chunk's pass over one micro-batch.

    Megatron's full recompute follows only the hidden states from layer to layer. So readers get a leaf, whose gradient
    rejoins the writer's graph when backward, which runs later operations first, has come back to the writer.

    Attributes:
        received: The names of those that an earlier chunk wrote.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._has_backward = torch.is_grad_enabled()
        self.received: Container[str] = ()

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def write(self, tensors: Mapping[str, Tensor], trunk: Tensor) -> Tensor:
        """Every reader must depend on the result, which stands in for `trunk`."""
        if not self._has_backward:
            self._tensors |= tensors
            return trunk
        for name, tensor in tensors.items():
            # A recomputed writer finds the leaf of its first pass, which had no graph.
            if name not in self._tensors:
                wanted = tensor.requires_grad or not torch.is_grad_enabled()
                self._tensors[name] = tensor.detach().requires_grad_(wanted)
        return _Rejoin.apply([self._tensors[name] for name in tensors], trunk, *tensors.values())

    def joined(self, hidden: Tensor, widths: Mapping[str, int]) -> Tensor:
        """One tensor for the next chunk, with zeros for what a later layer writes."""
        parts = [hidden]
        for name, width in widths.items():
            shape = len(hidden), 1, width
            parts.append(self[name].reshape(shape) if name in self._tensors else hidden.new_zeros(shape))
        return torch.cat(parts, dim=-1)

    def parted(self, joined: Tensor, widths: Mapping[str, int], written: Container[str]) -> Tensor:
        """The hidden states in the tensor of the chunk before, which has `written` some of the others."""
        self.received = written
        hidden, *parts = joined.split([joined.shape[-1] - sum(widths.values()), *widths.values()], dim=-1)
        tensors = {name: part.contiguous() for name, part in zip(widths, parts, strict=True) if name in written}
        return self.write(tensors, hidden.contiguous())


class _Rejoin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaves: list[Tensor], trunk: Tensor, *written: Tensor) -> Tensor:
        ctx.leaves = leaves
        return trunk.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gathered = [leaf.grad for leaf in ctx.leaves]
        for leaf in ctx.leaves:
            leaf.grad = None
        return None, grads[0], *gathered
