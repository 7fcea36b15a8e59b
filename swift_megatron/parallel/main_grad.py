"""Adds weights' gradients straight to DDP's buffer, `main_grad`, so that no tensor of a weight's size is made."""

from typing import Any

import torch
from torch import Tensor

from swift_megatron.cpu import matmul as cpu_matmul
from swift_megatron.cpu.embedding import embedding_summed_in_fp32


def main_grad_of(weight: Tensor) -> Tensor | None:
    """None for a frozen weight, and for a tensor that was computed from weights."""
    return vars(weight).get("main_grad") if weight.requires_grad else None


def add_weight_gradient(total: Tensor, grad: Tensor, inputs: Tensor) -> None:
    """Add `grad.t() @ inputs` to `total`. On CUDA the matmul does the adding, also of half precision into fp32."""
    if not total.is_cuda:
        cpu_matmul.add_weight_gradient(total, grad, inputs)
    elif total.dtype == grad.dtype:
        total.addmm_(grad.t(), inputs)
    elif grad.dtype == torch.bfloat16 and torch.cuda.get_device_capability(total.device) < (8, 0):
        total.add_(grad.t() @ inputs)
    else:
        torch.addmm(total, grad.t(), inputs, out_dtype=total.dtype, out=total)


def await_gradient(parameter: Tensor) -> None:
    """Note that DDP starts this parameter's reduction when autograd delivers a gradient, and fails on none."""
    vars(parameter)["awaits_gradient"] = True


def placeholder_gradient(weight: Tensor, *, only_use: bool) -> Tensor | None:
    """What to hand autograd after adding to `main_grad`.

    Args:
        only_use: No other operation gives this weight a gradient, so DDP may discard what autograd delivers.
    """
    marks = vars(weight)
    if not marks.get("awaits_gradient"):
        return None
    if only_use:
        marks["grad_added_to_main_grad"] = True
    return torch.empty_like(weight) if only_use else torch.zeros_like(weight)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table = table
        return torch.embedding(table, ids)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor | None]:
        vars(ctx.table)["main_grad"].index_add_(0, ctx.saved_tensors[0].flatten(), grads[0].flatten(0, -2).float())
        return None, placeholder_gradient(ctx.table, only_use=False)


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    """`F.embedding`, whose own gradient is a new table of mostly zeros in every micro-batch."""
    main_grad = main_grad_of(table)
    if main_grad is not None and main_grad.dtype == torch.float32:
        return _Embedding.apply(ids, table)
    if table.is_cuda or not (table.requires_grad and torch.is_grad_enabled()):
        return torch.embedding(table, ids)
    return embedding_summed_in_fp32(ids, table)
