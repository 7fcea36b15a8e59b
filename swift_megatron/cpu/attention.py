"""Attention over a pack on a CPU, without masks or copies of shared keys.

Each span attends to its own tokens, and to each earlier run of keys apart. The results are mixed by their softmax
masses. Backward needs no mixing: given the whole output and mass, the kernel's gradients for the parts add up.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# The kernels behind `scaled_dot_product_attention`, which does not pass the mass on.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Tile(NamedTuple):
    """Queries that see all of a run of keys or, if `causal`, are those keys' own tokens."""

    queries: slice
    keys: slice
    causal: bool


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """[t, heads, ...] seen as [groups, heads of a group, t, ...]."""
    return tensor.unflatten(1, (groups, -1)).movedim(0, 2)


def _operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """Each head gets a view of its group's keys: the kernel's own grouping gives backward only one thread a group."""
    groups = key.shape[1]
    query = _by_group(query, groups)
    return query, *(_by_group(each, groups).expand(-1, query.shape[1], -1, -1) for each in (key, value))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, parts: list[Tile]) -> Tensor:
        output, log_mass = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, log_mass)
        ctx.parts = parts
        outputs, masses = (_by_group(each, key.shape[1]) for each in (output, log_mass))
        query, key, value = _operands(query, key, value)
        for rows, keys, causal in parts:
            result, mass = _FORWARD(query[:, :, rows], key[:, :, keys], value[:, :, keys], 0.0, causal)
            if not causal:
                # Causal parts come first, so these rows have a result already.
                share = (masses[:, :, rows] - mass).sigmoid_()[..., None]
                result = result.float().lerp_(outputs[:, :, rows].float(), share)
                mass = torch.logaddexp(mass, masses[:, :, rows])
            outputs[:, :, rows], masses[:, :, rows] = result, mass
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # In half precision this kernel takes up to four times as long.
        grad, *inputs, output, log_mass = (each.float() for each in (grads[0].contiguous(), *ctx.saved_tensors))
        groups = inputs[1].shape[1]
        totals = [each.new_zeros(each.shape) for each in inputs]
        grad, output, log_mass, grad_query, grad_key, grad_value = (
            _by_group(each, groups) for each in (grad, output, log_mass, *totals)
        )
        query, key, value = _operands(*inputs)
        for rows, keys, causal in ctx.parts:
            operands = query[:, :, rows], key[:, :, keys], value[:, :, keys]
            own = _BACKWARD(grad[:, :, rows], *operands, output[:, :, rows], log_mass[:, :, rows], 0.0, causal)
            grad_query[:, :, rows].add_(own[0])
            grad_key[:, :, keys].add_(own[1].sum(1, keepdim=True))
            grad_value[:, :, keys].add_(own[2].sum(1, keepdim=True))
        return *(total.to(grads[0].dtype) for total in totals), None


def attend_in_parts(query: Tensor, key: Tensor, value: Tensor, parts: list[Tile]) -> Tensor:
    """[t, heads, d] outputs for [t, heads, d] queries and the whole pack's [keys, groups, d] keys and values."""
    # The kernels take a head's channels to be adjacent without checking, and a product of few rows comes transposed.
    return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), parts)
