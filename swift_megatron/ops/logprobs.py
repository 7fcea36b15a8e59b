"""The output projection fused with log-softmax, a chunk of tokens and a shard of the vocabulary at a time.

Full logits never exist: ranks exchange four numbers a token, and backward projects every chunk but the last again.
Everything after the projection is fp32, whatever the weights' dtype and any autocast.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.cpu.matmul import input_gradient, linear
from swift_megatron.ops.sizes import CHUNK_ELEMENTS, VOCAB_BLOCK_ROWS
from swift_megatron.parallel.collectives import gather_rows
from swift_megatron.parallel.main_grad import add_weight_gradient, main_grad_of, placeholder_gradient
from swift_megatron.utils.compiled import compiled_on_cuda

EntropyUse = Literal["none", "metric", "loss"]


@dataclass(frozen=True)
class Projection:
    """How a rank's [rows, hidden] shard of the output weight becomes logits.

    Attributes:
        vocab_size: Real ids over all ranks; rows past it are padding and take no probability.
        group: The tensor-parallel group, or None for a whole weight.
        softcap: The bound to which a tanh squeezes the logits, before the temperature.
    """

    vocab_size: int
    group: dist.ProcessGroup | None = None
    temperature: float = 1.0
    chunk_tokens: int | None = None
    softcap: float | None = None


def soft_capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else torch.tanh(logits.float() / softcap) * softcap


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def _locate(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """[n, 1] column of each target in a block, and whether it is there at all."""
    columns = columns[:, None]
    return columns.clamp(0, width - 1), (columns >= 0) & (columns < width)


@compiled_on_cuda
def block_statistics(
    logits: Tensor, columns: Tensor, temperature: float, softcap: float | None, entropy: bool
) -> Tensor:
    """[4, n] the max logit; and with x = logit - max, the sum of exp(x), the target's x and the sum of x exp(x)."""
    logits = _scaled(soft_capped(logits, softcap), temperature)
    max_logit = logits.amax(-1)
    centred = logits - max_logit[:, None]
    columns, owned = _locate(columns, logits.shape[1])
    picked = torch.where(owned, centred.gather(1, columns), -torch.inf)[:, 0]
    moment = centred.exp().mul_(centred).sum(-1) if entropy else torch.zeros_like(max_logit)
    return torch.stack([max_logit, centred.exp_().sum(-1), picked, moment])


def merged_statistics(parts: Tensor) -> Tensor:
    """The statistics of several blocks, [blocks, 4, n], as those of one."""
    maxima, sums, picks, moments = parts.unbind(1)
    max_logit = maxima.amax(0)
    shifts = maxima - max_logit
    scales = shifts.exp()
    moment = ((moments + sums * shifts) * scales).sum(0)
    return torch.stack([max_logit, (sums * scales).sum(0), (picks + shifts).amax(0), moment])


@compiled_on_cuda
def block_gradient(
    logits: Tensor,
    columns: Tensor,
    temperature: float,
    softcap: float | None,
    statistics: Tensor,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
) -> Tensor:
    """The logits' gradient, in their dtype. `statistics` ends with the last rows of `whole_statistics`."""
    capped = soft_capped(logits, softcap)
    log_p = (_scaled(capped, temperature) - statistics[-2, :, None]).sub_(statistics[-1, :, None])
    grad_logprobs = grad_logprobs[:, None] / temperature
    factor = -grad_logprobs
    if grad_entropy is not None:
        # d entropy / d logit = -p (log p + entropy)
        factor = (log_p + statistics[-3, :, None]).mul_(grad_entropy[:, None] / -temperature).add_(factor)
    gradient = log_p.exp_().mul_(factor)
    if logits.is_cuda:
        # A scatter would make the compiled kernel store all of the fp32 gradient before rounding it.
        is_target = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
        gradient = torch.where(is_target, gradient + grad_logprobs, gradient)
    else:
        columns, owned = _locate(columns, logits.shape[1])
        gradient.scatter_add_(1, columns, grad_logprobs * owned)
    if softcap is not None:
        gradient.mul_(1 - (capped / softcap).square())
    return gradient.to(logits.dtype)


def even_chunks(tokens: int, most: int) -> list[slice]:
    """Of about equal size."""
    count = -(-tokens // most)
    size = -(-tokens // max(count, 1))
    return [slice(index * size, (index + 1) * size) for index in range(count)]


def whole_statistics(own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """From this rank's merged statistics, [4, n] target log-prob, entropy, max logit and log-sum-exp less that max."""
    max_logit, sum_exp, picked, moment = merged_statistics(gather_rows(own, group)) if group else own
    log_sum = sum_exp.log()
    return torch.stack([picked - log_sum, log_sum - moment / sum_exp, max_logit, log_sum])


class _Shard:
    """This rank's rows of the vocabulary, in blocks."""

    def __init__(self, weight: Tensor, projection: Projection) -> None:
        self.group, self.temperature, self.softcap = projection.group, projection.temperature, projection.softcap
        start = len(weight) * (self.group.rank() if self.group else 0)
        self.block_rows = VOCAB_BLOCK_ROWS[weight.device.type] or len(weight)
        self.blocks = weight[: projection.vocab_size - start].split(self.block_rows)
        self.starts = [start + index * self.block_rows for index in range(len(self.blocks))]
        self.chunk_tokens = projection.chunk_tokens or max(1, CHUNK_ELEMENTS[weight.device.type] // len(weight))

    def chunks(self, tokens: int) -> list[slice]:
        return even_chunks(tokens, self.chunk_tokens)

    def project(self, hidden: Tensor) -> Iterator[Tensor]:
        return (linear(hidden, block) for block in self.blocks)

    def normalise(self, logits: Iterable[Tensor], targets: Tensor, entropy: bool) -> Tensor:
        parts = [
            block_statistics(block, targets - start, self.temperature, self.softcap, entropy)
            for block, start in zip(logits, self.starts, strict=True)
        ]
        return whole_statistics(merged_statistics(torch.stack(parts)) if len(parts) > 1 else parts[0], self.group)

    def project_back(
        self,
        logits: Iterable[Tensor],
        hidden: Tensor,
        targets: Tensor,
        statistics: Tensor,
        grads: tuple[Tensor, Tensor | None],
        grad_weight: Tensor | None,
    ) -> Tensor:
        """Add to the weight's gradient, and return that of the hidden states, from those of log-probs and entropy."""
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for index, (block, weight) in enumerate(zip(logits, self.blocks, strict=True)):
            columns = targets - self.starts[index]
            grad = block_gradient(block, columns, self.temperature, self.softcap, statistics, *grads)
            grad_hidden.add_(input_gradient(grad, weight))
            if grad_weight is not None:
                add_weight_gradient(grad_weight.narrow(0, index * self.block_rows, len(weight)), grad, hidden)
        return grad_hidden


def gradient_buffer(weight: Tensor) -> Tensor | None:
    main_grad = main_grad_of(weight)
    return torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad and main_grad is None else main_grad


def handed_to_autograd(buffer: Tensor | None, weight: Tensor) -> Tensor | None:
    if buffer is None:
        return None
    return placeholder_gradient(weight, only_use=False) if buffer is main_grad_of(weight) else buffer.to(weight.dtype)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        projection: Projection,
        entropy: EntropyUse,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        shard = _Shard(weight, projection)
        results = hidden.new_empty(4, len(hidden), dtype=torch.float32)
        chunks = shard.chunks(len(hidden))
        kept: list[Tensor] = []
        for rows in chunks:
            if rows is chunks[-1] and keep:
                kept = list(shard.project(hidden[rows]))
            results[:, rows] = shard.normalise(kept or shard.project(hidden[rows]), targets[rows], entropy != "none")
        logprobs, entropies = results[0].clone(), results[1].clone()
        ctx.save_for_backward(hidden, targets, results[1 if entropy == "loss" else 2 :].clone(), *kept)
        ctx.weight, ctx.projection, ctx.entropy = weight, projection, entropy
        if entropy != "loss":
            ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_logprobs, grad_entropy = grads
        hidden, targets, statistics, *kept = ctx.saved_tensors
        shard = _Shard(ctx.weight, ctx.projection)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = gradient_buffer(ctx.weight)
        chunks = shard.chunks(len(hidden))
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in chunks:
                logits = kept if rows is chunks[-1] else shard.project(hidden[rows])
                own = grad_logprobs[rows], grad_entropy[rows] if ctx.entropy == "loss" else None
                grad_hidden[rows] = shard.project_back(
                    logits, hidden[rows], targets[rows], statistics[:, rows], own, grad_weight
                )
        return grad_hidden, handed_to_autograd(grad_weight, ctx.weight), None, None, None, None


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, projection: Projection, entropy: EntropyUse = "none"
) -> tuple[Tensor, Tensor | None]:
    """[n] fp32 log-probs of `targets` and, if asked, entropies; a "metric" entropy carries no graph.

    The gradient of `hidden` covers this rank's shard only: the caller sums it over the group.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        logprobs, entropies = _LogProbs.apply(hidden, weight, targets, projection, entropy, torch.is_grad_enabled())
    return logprobs, None if entropy == "none" else entropies


class _WeightedLogProb(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, projection: Projection, grad: Tensor
    ) -> Tensor:
        shard = _Shard(weight, projection)
        grad_logprobs = weights * grad
        ctx.grad_hidden = torch.empty_like(hidden)
        grad_weight = gradient_buffer(weight)
        total = hidden.new_zeros((), dtype=torch.float64)
        for rows in shard.chunks(len(hidden)):
            logits = list(shard.project(hidden[rows]))
            statistics = shard.normalise(logits, targets[rows], entropy=False)
            total += (statistics[0] * weights[rows]).sum(dtype=torch.float64)
            ctx.grad_hidden[rows] = shard.project_back(
                logits, hidden[rows], targets[rows], statistics, (grad_logprobs[rows], None), grad_weight
            )
            del logits
        ctx.grad_weight = handed_to_autograd(grad_weight, weight)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.grad_hidden, ctx.grad_weight
        del ctx.grad_hidden, ctx.grad_weight
        return grad_hidden, grad_weight, None, None, None, None


def weighted_logprob(
    hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, projection: Projection, grad: Tensor
) -> Tensor:
    """The sum of `weights` times the targets' log-probs, projecting each token once instead of twice.

    Args:
        grad: The gradient that backward will bring to this sum. It is applied now, while the logits exist, and what
            backward really brings is not read; so the loss must be linear in the sum.
    """
    if not torch.is_grad_enabled():
        return (token_logprobs(hidden, weight, targets, projection)[0] * weights).sum(dtype=torch.float64)
    with torch.autocast(hidden.device.type, enabled=False):
        return _WeightedLogProb.apply(hidden, weight, targets, weights, projection, grad.float())
