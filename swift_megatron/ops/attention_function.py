"""Autograd for attention whose kernels give a log-sum-exp, and attention sinks.

A sink is one more key, with a learnt score and a value of zero. So it is merged in like any other part of the keys, and
a kernel's backward, given the merged output and log-sum-exp, needs to know nothing of it.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from swift_megatron.utils.compiled import compiled_on_cuda


class FusedAttention(Protocol):
    """Attention over one pack. Tensors are [tokens, heads, d], and the fp32 log-sum-exp is [tokens, heads]."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """The output, the log-sum-exp, and anything else that backward needs."""

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor]:
        """The gradients of query, key and value, given those three and the results of `forward`."""


def attend_with(attention: FusedAttention, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    # The kernels take a head's channels to be adjacent without checking, and a matmul of few rows comes transposed.
    return _AttentionFunction.apply(query.contiguous(), key.contiguous(), value.contiguous(), sinks, attention)


@compiled_on_cuda
def _merge_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> None:
    output.mul_((logsumexp - sinks.float()).sigmoid()[..., None])
    logsumexp.copy_(torch.logaddexp(logsumexp, sinks.float()))


@compiled_on_cuda
def _sink_gradient(grad: Tensor, output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    weights = (sinks.float() - logsumexp).exp()
    return -(weights * (grad.float() * output.float()).sum(2)).sum(0).to(sinks.dtype)


class _AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, attention: FusedAttention
    ) -> Tensor:
        output, logsumexp, *rest = attention.forward(query, key, value)
        if sinks is not None:
            _merge_sinks(output, logsumexp, sinks)
        ctx.save_for_backward(sinks, query, key, value, output, logsumexp, *rest)
        ctx.attention = attention
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, (sinks, *saved) = grads[0].contiguous(), ctx.saved_tensors
        grad_sinks = _sink_gradient(grad, saved[3], saved[4], sinks) if ctx.needs_input_grad[3] else None
        return *ctx.attention.backward(grad, saved), grad_sinks, None
