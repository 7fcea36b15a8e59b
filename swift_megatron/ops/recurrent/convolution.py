"""A short causal convolution of each channel, then SiLU, over a pack whose segments continue their prefixes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.ops.packing import Segment
from swift_megatron.utils.compiled import compiled_on_cuda
from swift_megatron.utils.transfer import to_device


class PackedConvolution:
    """Most tokens read the rows just before their own. Those near a segment's start look theirs up."""

    def __init__(self, segments: Sequence[Segment], kernel: int, device: torch.device) -> None:
        # The rows of each sequence's last inputs, with -1 before its start.
        tails: list[list[int]] = []
        windows: list[list[int]] = []
        for segment, start in zip(segments, accumulate((each.length for each in segments), initial=0), strict=False):
            before = [-1] * (kernel - 1) if segment.prefix is None else tails[segment.prefix]
            own = range(start, start + segment.length)
            opening = [*before, *own[: kernel - 1]]
            windows += [opening[at : at + kernel] for at in range(len(opening) - kernel + 1)]
            tails.append([*before, *own[-kernel:]][min(kernel, segment.length) :])
        self._windows = to_device(np.array(windows, np.int64).reshape(len(windows), kernel), device)
        self._tails = np.array(tails, np.int64).reshape(len(tails), kernel - 1)

    def __call__(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """[t, heads, c] from [t, heads, c] inputs and a [kernel, heads, c] fp32 weight, oldest tap first."""
        if torch.is_grad_enabled():
            return _Convolution.apply(inputs, weight, self._windows)
        return _convolution_forward(inputs, weight, self._windows)

    def last_inputs(self, inputs: Tensor) -> Tensor:
        """[segments, kernel - 1, heads, c] what a token after each segment would read."""
        return _rows(inputs, to_device(self._tails, inputs.device))


def _rows(inputs: Tensor, rows: Tensor) -> Tensor:
    return torch.where(rows[:, :, None, None] >= 0, inputs[rows.clamp(min=0)], 0)


def _convolved(inputs: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
    total = inputs * weight[-1]
    for age in range(1, len(weight)):
        total[age:].addcmul_(inputs[:-age], weight[-1 - age])
    return total.index_copy_(0, windows[:, -1], (_rows(inputs, windows) * weight).sum(1))


@compiled_on_cuda
def _convolution_forward(inputs: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
    return F.silu(_convolved(inputs, weight, windows), inplace=True).to(inputs.dtype)


@compiled_on_cuda
def _convolution_backward(
    grad: Tensor, inputs: Tensor, weight: Tensor, windows: Tensor, trained: bool
) -> tuple[Tensor, Tensor | None]:
    grad = torch.ops.aten.silu_backward(grad.float(), _convolved(inputs, weight, windows))
    at_starts = grad.index_select(0, windows[:, -1])[:, None]
    grad.index_fill_(0, windows[:, -1], 0)
    grad_inputs = grad * weight[-1]
    for age in range(1, len(weight)):
        grad_inputs[:-age].addcmul_(grad[age:], weight[-1 - age])
    looked_up = torch.where(windows[:, :, None, None] >= 0, at_starts * weight, 0)
    grad_inputs.index_add_(0, windows.clamp(min=0).flatten(), looked_up.flatten(0, 1))
    if not trained:
        return grad_inputs.to(inputs.dtype), None
    taps = [(grad[age:] * inputs[: -age or None]).sum(0) for age in reversed(range(len(weight)))]
    return grad_inputs.to(inputs.dtype), torch.stack(taps) + (at_starts * _rows(inputs, windows)).sum(0)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, windows)
        return _convolution_forward(inputs, weight, windows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, windows = ctx.saved_tensors
        return *_convolution_backward(grads[0], inputs, weight, windows, ctx.needs_input_grad[1]), None
