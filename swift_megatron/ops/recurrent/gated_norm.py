"""An RMS norm whose output is multiplied by the SiLU of a gate, saving only its inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.utils.compiled import compiled_on_cuda


def _normed(hidden: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    exact = hidden.float()
    scale = (torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square() / hidden.shape[-1] + eps).rsqrt()
    return exact * scale, scale


@compiled_on_cuda
def _gated_norm_forward(hidden: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normed(hidden, eps)[0].mul_(weight).mul_(F.silu(gate.float())).to(hidden.dtype)


@compiled_on_cuda
def _gated_norm_backward(
    grad: Tensor, hidden: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    (normed, scale), exact_gate = _normed(hidden, eps), gate.float()
    grad_gate = torch.ops.aten.silu_backward((normed * weight).mul_(grad), exact_gate)
    gated = F.silu(exact_gate).mul_(grad)
    terms = gated * normed
    grad_weight = terms.flatten(0, -2).sum(0)
    along = terms.mul_(weight).mean(-1, keepdim=True)
    grad_hidden = gated.mul_(weight).addcmul_(normed, along, value=-1).mul_(scale)
    return grad_hidden.to(hidden.dtype), grad_gate.to(gate.dtype), grad_weight


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(hidden, gate, weight)
        ctx.eps = eps
        return _gated_norm_forward(hidden, gate, weight, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        hidden, gate, weight = ctx.saved_tensors
        return *_gated_norm_backward(grads[0], hidden, gate, weight, ctx.eps), None


def gated_norm(hidden: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`weight` is in fp32."""
    return (_GatedNorm.apply if torch.is_grad_enabled() else _gated_norm_forward)(hidden, gate, weight, eps)
