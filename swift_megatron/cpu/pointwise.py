"""Backward passes of the norm and the gate that need no compiler to be quick."""

from collections.abc import Callable

import torch
from torch import Tensor


def norm_backward(grad: Tensor, hidden: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Only a layer norm has a fused kernel here. With a mean of 0 it differs by one term, which is added back."""
    grad, exact_weight = grad.float(), weight.float()
    grad_hidden, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
        grad, hidden.float(), weight.shape, torch.zeros_like(scale), scale, exact_weight, None, [True, True, False]
    )
    grad_hidden.add_((grad @ exact_weight)[..., None].mul_(scale), alpha=1 / len(weight))
    return grad_hidden.to(hidden.dtype), grad_weight.to(weight.dtype)


def gate_backward(
    grad: Tensor, inputs: Tensor, activation: Callable[[Tensor], Tensor], backward: Callable[..., Tensor]
) -> Tensor:
    """Writing each half in place saves passes over memory. `backward` is the activation's."""
    gates, ups = inputs.chunk(2, dim=-1)
    result = torch.empty_like(inputs)
    grad_gates, grad_ups = result.chunk(2, dim=-1)
    backward(torch.mul(grad, ups, out=grad_gates), gates, grad_input=grad_gates)
    torch.mul(activation(gates), grad, out=grad_ups)
    return result
