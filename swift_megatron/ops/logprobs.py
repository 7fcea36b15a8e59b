"""The output projection fused with log-softmax, a chunk of tokens and a shard of the vocabulary at a time.

Full logits never exist: ranks exchange four numbers a token, and backward projects each chunk again. Everything
after the projection is fp32, whatever the weights' dtype and any autocast.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.parallel.collectives import gather_rows
from swift_megatron.parallel.cpu_matmul import linear

# Logits held at once. A GPU needs large products to stay busy; a CPU is faster with less memory to touch.
CHUNK_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 27}

EntropyUse = Literal["none", "metric", "loss"]


@dataclass(frozen=True)
class Projection:
    """How a rank's [rows, hidden] shard of the output weight becomes logits.

    Attributes:
        vocab_size: Real ids over all ranks; rows past it are padding and take no probability.
        group: The tensor-parallel group, or None for a whole weight.
        in_place: Add the weight's gradient straight to its `main_grad`, sparing a tensor of its size.
    """

    vocab_size: int
    group: dist.ProcessGroup | None = None
    temperature: float = 1.0
    chunk_tokens: int | None = None
    in_place: bool = False


class _Shard:
    def __init__(self, weight: Tensor, projection: Projection) -> None:
        self.projection = projection
        self.start = len(weight) * (projection.group.rank() if projection.group else 0)
        self.weight = weight[: projection.vocab_size - self.start]
        self.chunk_tokens = projection.chunk_tokens or max(1, CHUNK_ELEMENTS[weight.device.type] // len(weight))

    def chunks(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's fp32 logits, of about equal size."""
        count = -(-len(hidden) // self.chunk_tokens)
        size = -(-len(hidden) // max(count, 1))
        for index in range(count):
            rows = slice(index * size, (index + 1) * size)
            logits = linear(hidden[rows], self.weight).float()
            yield rows, logits if self.projection.temperature == 1 else logits.div_(self.projection.temperature)

    def locate(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """[n, 1] column of each target in this shard, and whether it is there at all."""
        columns = targets[:, None] - self.start
        return columns.clamp(0, len(self.weight) - 1), (columns >= 0) & (columns < len(self.weight))

    def normalise(self, logits: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        """Overwrite the logits with exp(logit - this shard's peak), and reduce over the whole vocabulary.

        Returns:
            [n] this shard's peak, and [4, n] target log-prob, entropy, peak and log of the sum of exp(logit - peak).
        """
        own_peak = logits.amax(-1)
        centred = logits.sub_(own_peak[:, None])
        columns, owned = self.locate(targets)
        picked = torch.where(owned, centred.gather(1, columns), -torch.inf)[:, 0]
        moment = centred.exp().mul_(centred).sum(-1) if entropy else torch.zeros_like(own_peak)
        statistics = torch.stack([own_peak, centred.exp_().sum(-1), picked, moment])
        group = self.projection.group
        peaks, masses, picks, moments = (gather_rows(statistics, group) if group else statistics[None]).unbind(1)
        peak = peaks.amax(0)
        shifts = peaks - peak
        mass = (masses * shifts.exp()).sum(0)
        mean_logit = ((moments + masses * shifts) * shifts.exp()).sum(0) / mass
        log_mass = mass.log()
        return own_peak, torch.stack([(picks + shifts).amax(0) - log_mass, log_mass - mean_logit, peak, log_mass])

    def project_back(
        self, grad_logits: Tensor, targets: Tensor, grad_logprobs: Tensor, hidden: Tensor, grad_weight: Tensor | None
    ) -> Tensor:
        """Add each target's own term to the logits' gradient, and carry it to the weight and the hidden states."""
        columns, owned = self.locate(targets)
        grad_logits.scatter_add_(1, columns, grad_logprobs[:, None] * owned)
        grad_logits = grad_logits.to(hidden.dtype)
        scale = 1 / self.projection.temperature
        if grad_weight is not None:
            rows = grad_weight[: len(self.weight)]
            if rows.dtype == hidden.dtype == torch.float32:
                rows.addmm_(grad_logits.t(), hidden, alpha=scale)
            else:
                rows.add_(grad_logits.t() @ hidden, alpha=scale)
        return (grad_logits @ self.weight).mul_(scale)


def _gradient_buffer(weight: Tensor, projection: Projection) -> Tensor | None:
    if not weight.requires_grad:
        return None
    return vars(weight)["main_grad"] if projection.in_place else torch.zeros_like(weight, dtype=torch.float32)


def _handed_to_autograd(buffer: Tensor | None, weight: Tensor, projection: Projection) -> Tensor | None:
    return None if buffer is None or projection.in_place else buffer.to(weight.dtype)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, projection: Projection, entropy: EntropyUse
    ) -> tuple[Tensor, Tensor]:
        shard = _Shard(weight, projection)
        results = hidden.new_empty(4, len(hidden), dtype=torch.float32)
        for rows, logits in shard.chunks(hidden):
            _, results[:, rows] = shard.normalise(logits, targets[rows], entropy != "none")
        logprobs, entropies = results[0].clone(), results[1].clone()
        ctx.save_for_backward(hidden, targets, results[1:].clone() if entropy == "loss" else results[2:].clone())
        ctx.weight, ctx.projection, ctx.entropy = weight, projection, entropy
        if entropy != "loss":
            ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_logprobs, grad_entropy = grads
        hidden, targets, statistics = ctx.saved_tensors
        peak, log_mass = statistics[-2:, :, None]
        shard = _Shard(ctx.weight, ctx.projection)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = _gradient_buffer(ctx.weight, ctx.projection)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, logits in shard.chunks(hidden):
                log_p = logits.sub_(peak[rows]).sub_(log_mass[rows])
                factor = -grad_logprobs[rows, None]
                if ctx.entropy == "loss":
                    # d entropy / d logit = -p (log p + entropy)
                    factor = (log_p + statistics[0, rows, None]).mul_(-grad_entropy[rows, None]).add_(factor)
                grad_hidden[rows] = shard.project_back(
                    log_p.exp_().mul_(factor), targets[rows], grad_logprobs[rows], hidden[rows], grad_weight
                )
        return grad_hidden, _handed_to_autograd(grad_weight, ctx.weight, ctx.projection), None, None, None


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, projection: Projection, entropy: EntropyUse = "none"
) -> tuple[Tensor, Tensor | None]:
    """[n] fp32 log-probs of `targets` and, if asked, entropies; a "metric" entropy carries no graph.

    The gradient of `hidden` covers this rank's shard only: the caller sums it over the group.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        logprobs, entropies = _LogProbs.apply(hidden, weight, targets, projection, entropy)
    return logprobs, None if entropy == "none" else entropies


class _WeightedLogProb(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, projection: Projection, grad: Tensor
    ) -> Tensor:
        shard = _Shard(weight, projection)
        grad_logprobs = weights * grad
        ctx.grad_hidden = torch.empty_like(hidden)
        grad_weight = _gradient_buffer(weight, projection)
        total = hidden.new_zeros((), dtype=torch.float64)
        for rows, logits in shard.chunks(hidden):
            own_peak, (logprobs, _, peak, log_mass) = shard.normalise(logits, targets[rows], entropy=False)
            total += (logprobs * weights[rows]).sum(dtype=torch.float64)
            factor = (own_peak - peak - log_mass).exp() * -grad_logprobs[rows]
            ctx.grad_hidden[rows] = shard.project_back(
                logits.mul_(factor[:, None]), targets[rows], grad_logprobs[rows], hidden[rows], grad_weight
            )
        ctx.grad_weight = _handed_to_autograd(grad_weight, weight, projection)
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
