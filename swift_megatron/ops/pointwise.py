"""RMS norm, gating and rotary embedding: compiled on CUDA, and saving as little as backward needs."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.cpu import pointwise as on_cpu
from swift_megatron.utils.compiled import compiled_on_cuda

aten = torch.ops.aten
_gelu_backward = functools.partial(aten.gelu_backward, approximate="tanh")


@compiled_on_cuda
def _norm_forward(hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    exact = hidden.float()
    length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
    scale = torch.rsqrt(length * length / hidden.shape[-1] + eps)
    return (exact * scale).to(hidden.dtype).mul_(weight), scale


@compiled_on_cuda
def _norm_backward(grad: Tensor, hidden: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    normed = hidden.float() * scale
    weight_terms = grad * normed
    along = (weight_terms * weight).mean(-1, keepdim=True)
    grad_hidden = (grad.float() * weight).addcmul_(normed, along, value=-1).mul_(scale)
    return grad_hidden.to(hidden.dtype), weight_terms.flatten(0, -2).sum(0).to(weight.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, scale = _norm_forward(hidden, weight, eps)
        ctx.save_for_backward(hidden, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        backward = on_cpu.norm_backward if grads[0].is_cpu else _norm_backward
        return *backward(grads[0], *ctx.saved_tensors), None


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RmsNorm.apply(hidden, weight, eps) if torch.is_grad_enabled() else _norm_forward(hidden, weight, eps)[0]


def _activate(gates: Tensor, gelu: bool) -> Tensor:
    return F.gelu(gates, approximate="tanh") if gelu else F.silu(gates)


@compiled_on_cuda
def _gate_forward(inputs: Tensor, gelu: bool) -> Tensor:
    gates, ups = inputs.chunk(2, dim=-1)
    return _activate(gates, gelu).mul_(ups)


@compiled_on_cuda
def _gate_backward(grad: Tensor, inputs: Tensor, gelu: bool) -> Tensor:
    gates, ups = inputs.chunk(2, dim=-1)
    backward = _gelu_backward if gelu else aten.silu_backward
    return torch.cat([backward(grad * ups, gates), _activate(gates, gelu) * grad], dim=-1)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.gelu = gelu
        return _gate_forward(inputs, gelu)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        grad, inputs, gelu = grads[0], ctx.saved_tensors[0], ctx.gelu
        if not grad.is_cpu:
            return _gate_backward(grad, inputs, gelu), None
        backward = _gelu_backward if gelu else aten.silu_backward
        return on_cpu.gate_backward(grad, inputs, functools.partial(_activate, gelu=gelu), backward), None


def gate(inputs: Tensor, gelu: bool) -> Tensor:
    """SwiGLU of the two halves of the last axis or, with `gelu`, GeGLU with the tanh approximation."""
    return _Gate.apply(inputs, gelu) if torch.is_grad_enabled() else _gate_forward(inputs, gelu)


def rotary_tables(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """[2, t, 1, d] cosines and sines of [d/2] or [t, 1, d/2] frequencies, at [t] or [t, d/2] positions.

    The first half turns the other way.
    """
    by_channel = positions[:, None] if positions.dim() == 1 else positions.repeat(1, 2)
    # An elementwise product, unlike a matmul, stays fp32 under autocast.
    angles = by_channel.float()[:, None] * torch.cat([-frequencies, frequencies], dim=-1)
    return torch.stack([angles.cos(), angles.sin()]) * scale


@compiled_on_cuda
def _turn(heads: Tensor, tables: Tensor, direction: int) -> Tensor:
    cos, sin = tables.unbind()
    width = tables.shape[-1]
    whole = width == heads.shape[-1]
    part = heads if whole else heads[..., :width]
    turned = (part * cos).addcmul_(part.roll(width // 2, -1), sin, value=direction).to(heads.dtype)
    return turned if whole else torch.cat([turned, heads[..., width:]], dim=-1)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, tables: Tensor) -> Tensor:
        ctx.save_for_backward(tables)
        return _turn(heads, tables, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _turn(grads[0], ctx.saved_tensors[0], -1), None


def rotate(heads: Tensor, tables: Tensor) -> Tensor:
    """Turn as many first channels of [t, heads, d] as the tables have, each with the one half that number away."""
    return _Rotate.apply(heads, tables) if torch.is_grad_enabled() else _turn(heads, tables, 1)
