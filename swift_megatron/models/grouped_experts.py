"""Runs all of a rank's experts in two grouped matrix products, in place of two products for each expert."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from torch import Tensor

from swift_megatron.config import TrainConfig


def groups_experts(config: TrainConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """torch's kernel wants bf16 on Hopper or later. The other three need each expert to run by itself."""
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and torch.cuda.get_device_capability(device) >= (9, 0)
        and config.tuner_type == "full"
        and config.transformer_impl == "local"
        and not config.overlap_grad_reduce
    )


class _GroupedLinear(torch.autograd.Function):
    """Stacks the weights anew in backward; autograd would keep a stacked copy for every micro-batch in flight."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, ends: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, ends, *weights)
        return F.grouped_mm(inputs, torch.stack(weights).mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, ends, *weights = ctx.saved_tensors
        grad = grads[0].contiguous()
        # The kernel need not write the gradient of an expert that got no token.
        idle = torch.diff(ends, prepend=ends.new_zeros(1)) == 0
        grad_weights = F.grouped_mm(grad.t(), inputs, offs=ends).masked_fill_(idle[:, None, None], 0)
        return F.grouped_mm(grad, torch.stack(weights), offs=ends), None, *grad_weights.unbind()


def group_experts(experts: Any) -> None:
    """Replace the forward of Megatron's `SequentialMLP`. Its parameters, and so checkpoints, stay as they are."""
    one_by_one = experts.forward
    for parameter in experts.parameters():
        # After one fused pass of the fallback, DDP would otherwise discard the gradients that autograd delivers.
        vars(parameter)["zero_out_wgrad"] = True

    def forward(hidden: Tensor, tokens_per_expert: Tensor, probs: Tensor, **options: Any) -> tuple[Tensor, None]:
        aligned = all(size * hidden.itemsize % 16 == 0 for size in experts.local_experts[0].linear_fc2.weight.shape)
        if not aligned or not len(hidden):
            return one_by_one(hidden, tokens_per_expert, probs, **options)
        ends = tokens_per_expert.cumsum(0).to(hidden.device, torch.int32, non_blocking=True)
        inner = _GroupedLinear.apply(hidden, ends, *(expert.linear_fc1.weight for expert in experts.local_experts))
        inner = weighted_bias_swiglu_impl(inner, None, probs.unsqueeze(-1))
        return _GroupedLinear.apply(inner, ends, *(expert.linear_fc2.weight for expert in experts.local_experts)), None

    experts.forward = forward
