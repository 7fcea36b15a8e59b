"""A linear layer for each expert, over tokens that are sorted by expert, with the weights in one stacked tensor."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.cpu.matmul import input_gradient, linear
from swift_megatron.parallel.main_grad import add_weight_gradient, main_grad_of, placeholder_gradient
from swift_megatron.utils.compiled import compiled_on_cuda
from swift_megatron.utils.transfer import to_device

# Elements of bf16 in the 16 bytes to which the kernel aligns each row.
_ALIGNMENT = 8


def has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """On other cards and dtypes, `grouped_mm` is itself a loop that reads the counts on the host."""
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


class TokenGroups:
    """How many consecutive tokens each expert has. `counts` may be on either side; it crosses only if it must."""

    def __init__(self, counts: Tensor, device: torch.device) -> None:
        self._counts, self._device = counts, device

    def __len__(self) -> int:
        return len(self._counts)

    @functools.cached_property
    def sizes(self) -> list[int]:
        return self._counts.tolist()

    @functools.cached_property
    def ends(self) -> Tensor:
        if self._counts.is_cpu and len(set(self.sizes)) == 1:
            # So it is in a decode step, whose CUDA graph can hold no copy from the host.
            return torch.arange(1, len(self) + 1, dtype=torch.int32, device=self._device) * self.sizes[0]
        ends = self._counts.cumsum(0, dtype=torch.int32)
        return ends if ends.is_cuda else to_device(ends, self._device)

    def membership(self, rows: int) -> Tensor:
        """[rows, experts], true where a row is an expert's."""
        started = torch.arange(rows, device=self._device)[:, None] >= F.pad(self.ends, (1, 0))
        return started[:, :-1] & ~started[:, 1:]

    def split(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return tokens[: sum(self.sizes)].split(self.sizes)


def grouped_linear(inputs: Tensor, weight: Tensor, groups: TokenGroups) -> Tensor:
    """[t, out] for [t, in] inputs and an [experts * out, in] weight. Rows past the last group are undefined."""
    rows, columns = len(weight) // len(groups), weight.shape[1]
    if not (len(inputs) and has_grouped_kernel(inputs.device, inputs.dtype)):
        return _ExpertByExpert.apply(inputs, weight, groups)
    if rows % _ALIGNMENT or columns % _ALIGNMENT:
        # In practice only a LoRA factor, which is small enough to copy.
        padding = 0, -columns % _ALIGNMENT, 0, -rows % _ALIGNMENT
        padded = F.pad(_stacked(weight, groups), padding).flatten(0, 1)
        return _InOneKernel.apply(F.pad(inputs, padding[:2]), padded, groups)[:, :rows]
    return _InOneKernel.apply(inputs.contiguous(), weight, groups)


def _stacked(weight: Tensor, groups: TokenGroups) -> Tensor:
    return weight.unflatten(0, (len(groups), -1))


@compiled_on_cuda
def _add_for_busy_experts(total: Tensor, gradients: Tensor, ends: Tensor) -> None:
    """The kernel need not write the gradient of an expert that got no token."""
    busy = torch.diff(ends, prepend=ends.new_zeros(1)) > 0
    total.add_(torch.where(busy[:, None, None], gradients, 0))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, TokenGroups], output: Tensor) -> None:
        tokens, ctx.weight, ctx.groups = inputs
        ctx.save_for_backward(tokens if ctx.weight.requires_grad else None)


def _gradient_target(weight: Tensor) -> Tensor:
    main_grad = main_grad_of(weight)
    return torch.zeros_like(weight) if main_grad is None else main_grad


def _for_autograd(weight: Tensor, target: Tensor) -> Tensor | None:
    return target if main_grad_of(weight) is None else placeholder_gradient(weight, only_use=True)


class _InOneKernel(_GroupedLinear):
    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, groups: TokenGroups) -> Tensor:
        return F.grouped_mm(inputs, _stacked(weight, groups).mT, offs=groups.ends)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, weight, groups, grad_weight = grads[0].contiguous(), ctx.weight, ctx.groups, None
        if weight.requires_grad:
            target, gradients = _gradient_target(weight), F.grouped_mm(grad.t(), *ctx.saved_tensors, offs=groups.ends)
            _add_for_busy_experts(_stacked(target, groups), gradients, groups.ends)
            grad_weight = _for_autograd(weight, target)
        return F.grouped_mm(grad, _stacked(weight, groups), offs=groups.ends), grad_weight, None


class _ExpertByExpert(_GroupedLinear):
    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, groups: TokenGroups) -> Tensor:
        output = inputs.new_empty(len(inputs), len(weight) // len(groups))
        for result, tokens, matrix in zip(*map(groups.split, (output, inputs)), _stacked(weight, groups), strict=True):
            if len(tokens):
                result.copy_(linear(tokens, matrix))
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, groups, grad_weight = ctx.weight, ctx.groups, None
        grad_inputs, by_expert = grads[0].new_empty(len(grads[0]), weight.shape[1]), groups.split(grads[0])
        for result, grad, matrix in zip(groups.split(grad_inputs), by_expert, _stacked(weight, groups), strict=True):
            if len(grad):
                result.copy_(input_gradient(grad, matrix))
        if weight.requires_grad:
            target, inputs = _gradient_target(weight), groups.split(*ctx.saved_tensors)
            for total, grad, tokens in zip(_stacked(target, groups), by_expert, inputs, strict=True):
                if len(grad):
                    add_weight_gradient(total, grad, tokens)
            grad_weight = _for_autograd(weight, target)
        return grad_inputs, grad_weight, None
