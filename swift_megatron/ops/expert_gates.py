"""The experts' gates beside SwiGLU. Each also applies the router's weights, and saves only its inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.utils.compiled import compiled_on_cuda

aten = torch.ops.aten


@compiled_on_cuda
def _geglu(inputs: Tensor, probs: Tensor) -> Tensor:
    gates, ups = inputs.chunk(2, dim=-1)
    return F.gelu(gates, approximate="tanh").mul_(ups).mul_(probs)


@compiled_on_cuda
def _geglu_backward(grad: Tensor, inputs: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    gates, ups = inputs.chunk(2, dim=-1)
    activated, weighted = F.gelu(gates, approximate="tanh"), (grad * probs).to(grad.dtype)
    grad_inputs = torch.cat([aten.gelu_backward(weighted * ups, gates, approximate="tanh"), weighted * activated], -1)
    return grad_inputs, (grad * activated * ups).sum(-1, keepdim=True, dtype=probs.dtype)


@compiled_on_cuda
def _clamped(inputs: Tensor, probs: Tensor, alpha: float, limit: float) -> Tensor:
    gates, ups = inputs.chunk(2, dim=-1)
    gates = gates.clamp(max=limit)
    return (gates * alpha).sigmoid_().mul_(gates).mul_(ups.clamp(-limit, limit).add_(1)).mul_(probs)


@compiled_on_cuda
def _clamped_backward(grad: Tensor, inputs: Tensor, probs: Tensor, alpha: float, limit: float) -> tuple[Tensor, Tensor]:
    free_gates, free_ups = inputs.chunk(2, dim=-1)
    gates, ups = free_gates.clamp(max=limit), free_ups.clamp(-limit, limit) + 1
    activated, weighted = gates * (gates * alpha).sigmoid(), (grad * probs).to(grad.dtype)
    grad_gates = aten.silu_backward(weighted * ups, gates * alpha) * (free_gates <= limit)
    grad_inputs = torch.cat([grad_gates, weighted * activated * (free_ups.abs() <= limit)], -1)
    return grad_inputs, (grad * activated * ups).sum(-1, keepdim=True, dtype=probs.dtype)


class _WeightedGate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        probs: Tensor,
        passes: tuple[Callable[..., Tensor], Callable[..., tuple[Tensor, Tensor]]],
        constants: tuple[float, ...],
    ) -> Tensor:
        ctx.save_for_backward(inputs, probs)
        ctx.backward_pass, ctx.constants = passes[1], constants
        return passes[0](inputs, probs, *constants)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.backward_pass(grads[0], *ctx.saved_tensors, *ctx.constants), None, None


def weighted_geglu(inputs: Tensor, probs: Tensor) -> Tensor:
    """`gelu(gate) * up * prob` with the tanh approximation, for [t, 2 * width] inputs and [t, 1] probs."""
    return _WeightedGate.apply(inputs, probs, (_geglu, _geglu_backward), ())


def weighted_clamped_swiglu(inputs: Tensor, probs: Tensor, alpha: float, limit: float) -> Tensor:
    """`gate * sigmoid(alpha * gate) * (up + 1) * prob`, with gates capped at `limit` and ups kept within it."""
    return _WeightedGate.apply(inputs, probs, (_clamped, _clamped_backward), (float(alpha), float(limit)))
