"""The generalised Jensen-Shannon divergence of a student from a teacher, fused with both output projections.

With teacher p, student q and M = beta p + (1 - beta) q, it is beta KL(p || M) + (1 - beta) KL(q || M). Beta 0 means
KL(p || q) and beta 1 means KL(q || p). Both are normalised over the ids that the two heads share.

Full logits never exist. Each chunk of tokens is projected once by each model, and its gradient is taken there and then.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.cpu.matmul import input_gradient, linear
from swift_megatron.ops.logprobs import (
    Projection,
    block_gradient,
    block_statistics,
    even_chunks,
    gradient_buffer,
    handed_to_autograd,
    merged_statistics,
    soft_capped,
    whole_statistics,
)
from swift_megatron.ops.sizes import DIVERGENCE_CHUNK_ELEMENTS, VOCAB_BLOCK_ROWS
from swift_megatron.parallel.collectives import gather_rows
from swift_megatron.parallel.main_grad import add_weight_gradient
from swift_megatron.utils.compiled import compiled_on_cuda

# A logit with no probability. It is finite, so that a probability of 0 times a log-ratio is 0.
_ABSENT = -1e20
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Divergence:
    """A token's loss is its divergence plus `sft_alpha` times its cross-entropy.

    Attributes:
        temperature: Divides both models' logits in the divergence. The cross-entropy has none.
        top_k: Renormalise both models over the teacher's likeliest ids. A `TeacherTopK` brings its own k.
    """

    beta: float
    temperature: float = 1.0
    top_k: int | None = None
    sft_alpha: float = 0.0


class TeacherHead(NamedTuple):
    """[n, k] inputs of a teacher's head, and its [rows, k] weight from the first id of the student's shard on."""

    hidden: Tensor
    weight: Tensor
    vocab_size: int
    softcap: float | None = None


class TeacherTopK(NamedTuple):
    """[n, k] distinct int64 ids, and their log-probs or logits before any temperature. -inf marks an empty place."""

    ids: Tensor
    logprobs: Tensor


class DivergenceLoss(NamedTuple):
    """The weighted sum of the tokens' losses, and its [n] unweighted terms, which carry no graph.

    Attributes:
        cross_entropies: None without `sft_alpha`.
    """

    total: Tensor
    divergences: Tensor
    cross_entropies: Tensor | None


def aligned_head(weight: Tensor, vocab_size: int, student_rows: int, group: dist.ProcessGroup) -> Tensor:
    """From a teacher's shard of its head, the rows for the ids in this rank's shard of the student's `student_rows`."""
    held, wanted, rank = len(weight), student_rows // group.size(), group.rank()
    if held == wanted or group.size() == 1:
        return weight

    def overlap(holder: int, taker: int) -> int:
        return max(0, min((holder + 1) * held, (taker + 1) * wanted, vocab_size) - max(holder * held, taker * wanted))

    sent = [overlap(rank, other) for other in range(group.size())]
    received = [overlap(other, rank) for other in range(group.size())]
    aligned = weight.new_empty(sum(received), weight.shape[1])
    dist.all_to_all_single(aligned, weight[: sum(sent)].contiguous(), received, sent, group=group)
    return aligned


def _log_softmax(logits: Tensor, softcap: float | None, temperature: float, statistics: Tensor) -> Tensor:
    scaled = soft_capped(logits, softcap).float() / temperature
    return scaled.sub_(statistics[-2, :, None]).sub_(statistics[-1, :, None])


def _log_mixture(p: Tensor, q: Tensor, beta: float) -> Tensor:
    return (p * beta).add_(q * (1 - beta)).clamp_(min=_SMALLEST_NORMAL).log_()


def _terms(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    """[2, n] these ids' part of the divergence's two weighted KLs: the student's and the teacher's."""
    if beta in (0, 1):
        first, second = (log_q, log_p) if beta else (log_p, log_q)
        kl = (first - second).mul_(first.exp()).sum(-1)
        return torch.stack([kl * beta, kl * (1 - beta)])
    q, p = log_q.exp(), log_p.exp()
    log_m = _log_mixture(p, q, beta)
    return torch.stack([q.mul_(log_q - log_m).sum(-1) * (1 - beta), p.mul_(log_p - log_m).sum(-1) * beta])


def _slope(log_q: Tensor, log_p: Tensor, beta: float, student_term: Tensor) -> Tensor:
    """The divergence's gradient for the student's logits after the temperature."""
    q = log_q.exp()
    if beta == 0:
        return q.sub_(log_p.exp())
    log_ratio = log_q - log_p if beta == 1 else (log_q - _log_mixture(log_p.exp(), q, beta)).mul_(1 - beta)
    return q.mul_(log_ratio.sub_(student_term[:, None]))


def _through_softcap(gradient: Tensor, logits: Tensor, softcap: float | None) -> Tensor:
    return gradient if softcap is None else gradient.mul_(1 - torch.tanh(logits.float() / softcap).square())


@compiled_on_cuda
def _block_terms(
    student: Tensor,
    teacher: Tensor,
    statistics: Tensor,
    softcap: float | None,
    teacher_softcap: float | None,
    temperature: float,
    beta: float,
) -> Tensor:
    log_q = _log_softmax(student, softcap, temperature, statistics[0])
    return _terms(log_q, _log_softmax(teacher, teacher_softcap, temperature, statistics[1]), beta)


@compiled_on_cuda
def _block_loss_gradient(
    student: Tensor,
    teacher: Tensor,
    statistics: Tensor,
    softcap: float | None,
    teacher_softcap: float | None,
    temperature: float,
    beta: float,
    student_term: Tensor,
    grad: Tensor,
    columns: Tensor,
    grad_logprobs: Tensor | None,
) -> Tensor:
    """The gradient of the student's logits, in their dtype."""
    log_q = _log_softmax(student, softcap, temperature, statistics[0])
    log_p = _log_softmax(teacher, teacher_softcap, temperature, statistics[1])
    gradient = _slope(log_q, log_p, beta, student_term).mul_(grad[:, None] / temperature)
    gradient = _through_softcap(gradient, student, softcap)
    if grad_logprobs is not None:
        gradient.add_(block_gradient(student.float(), columns, 1.0, softcap, statistics[2], grad_logprobs, None))
    return gradient.to(student.dtype)


@compiled_on_cuda
def _picked_logits(hidden: Tensor, weight: Tensor, rows: Tensor, owned: Tensor) -> Tensor:
    return (weight[rows].float() * hidden[:, None].float()).sum(-1) * owned


@compiled_on_cuda
def _picked_input_gradient(grad: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
    return (weight[rows].float() * grad[:, :, None]).sum(1)


@compiled_on_cuda
def _top_k_loss(
    student: Tensor, teacher: Tensor, present: Tensor, softcap: float | None, temperature: float, beta: float
) -> tuple[Tensor, Tensor]:
    """[n] divergences over the k places, and their [n, k] gradient for the student's logits."""
    log_q = torch.where(present, soft_capped(student, softcap) / temperature, _ABSENT).log_softmax(-1)
    log_p = torch.where(present, teacher.float() / temperature, _ABSENT).log_softmax(-1)
    terms = _terms(log_q, log_p, beta)
    return terms.sum(0), _through_softcap(
        _slope(log_q, log_p, beta, terms[0]), student, softcap
    ) * present / temperature


def _add_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    if total.dtype != values.dtype:
        # A common id comes up for most tokens. Half precision would round after each, so they are summed first.
        ordered = rows.sort().values
        rows, values = ordered, torch.zeros_like(values).index_add_(0, torch.searchsorted(ordered, rows), values)
    total.index_add_(0, rows, values.to(total.dtype))


class _Chunks:
    """One call's work on this rank. Without `grad`, the [n] gradient of the tokens' losses, it takes no gradients."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        projection: Projection,
        teacher: TeacherHead | TeacherTopK,
        settings: Divergence,
        targets: Tensor,
        grad: Tensor | None,
    ) -> None:
        self.hidden, self.weight, self.targets, self.grad = hidden, weight, targets, grad
        self.projection, self.teacher, self.settings = projection, teacher, settings
        self.group = projection.group if projection.group and projection.group.size() > 1 else None
        self.start = len(weight) * (self.group.rank() if self.group else 0)
        self.vocab_size = projection.vocab_size
        if isinstance(teacher, TeacherHead):
            self.vocab_size = min(self.vocab_size, teacher.vocab_size)
        shared, real = (
            min(max(size - self.start, 0), len(weight)) for size in (self.vocab_size, projection.vocab_size)
        )
        # The rows that both heads have, and those that the cross-entropy reads: these and then the student's own.
        self.shared = self._blocks(0, shared)
        self.blocks = self.shared + self._blocks(shared, real if settings.sft_alpha else shared)
        self.divergences = hidden.new_zeros(len(hidden), dtype=torch.float32)
        self.cross_entropies = torch.zeros_like(self.divergences)
        self.grad_hidden = None if grad is None else torch.empty_like(hidden)
        self.grad_weight = None if grad is None else gradient_buffer(weight)

    def run(self) -> None:
        elements, teacher = DIVERGENCE_CHUNK_ELEMENTS[self.weight.device.type], self.teacher
        projects = isinstance(teacher, TeacherHead) or self.settings.sft_alpha
        k = teacher.ids.shape[1] if isinstance(teacher, TeacherTopK) else self.settings.top_k or 0
        # Under top-k, a token gathers k rows of the weight, in fp32 and more than once.
        width = max(len(self.weight) if projects else 1, 2 * min(k, self.vocab_size) * self.weight.shape[1])
        for rows in even_chunks(len(self.hidden), self.projection.chunk_tokens or max(1, elements // width)):
            if isinstance(teacher, TeacherTopK):
                self._over_top_k(rows, TeacherTopK(teacher.ids[rows], teacher.logprobs[rows]))
            elif 0 < k < self.vocab_size:
                self._over_top_k(rows, self._top_k(rows, teacher, k))
            else:
                self._over_vocabulary(rows, teacher)

    def _blocks(self, first: int, end: int) -> list[slice]:
        size = VOCAB_BLOCK_ROWS[self.weight.device.type] or len(self.weight)
        return [slice(start, min(start + size, end)) for start in range(first, end, size)]

    def _columns(self, rows: slice, block: slice) -> Tensor:
        return self.targets[rows] - (self.start + block.start)

    def _statistics(self, rows: slice, logits: list[Tensor], temperature: float, softcap: float | None) -> Tensor:
        """`block_statistics` of this rank's ids, of which it may have none."""
        parts = [
            block_statistics(each, self._columns(rows, block), temperature, softcap, False)
            for each, block in zip(logits, self.blocks, strict=False)
        ]
        if parts:
            return merged_statistics(torch.stack(parts)) if len(parts) > 1 else parts[0]
        zeros = torch.zeros_like(self.divergences[rows])
        return torch.stack([zeros + _ABSENT, zeros, zeros - torch.inf, zeros])

    def _over_vocabulary(self, rows: slice, head: TeacherHead) -> None:
        settings, softcap = self.settings, self.projection.softcap
        student = [linear(self.hidden[rows], self.weight[block]) for block in self.blocks]
        teacher = [linear(head.hidden[rows], head.weight[block]) for block in self.shared]
        own = [
            self._statistics(rows, student[: len(teacher)], settings.temperature, softcap),
            self._statistics(rows, teacher, settings.temperature, head.softcap),
        ]
        if settings.sft_alpha:
            own.append(self._statistics(rows, student, 1.0, softcap))
        # [models, 4, n], in one collective.
        statistics = whole_statistics(torch.cat(own, 1), self.group).unflatten(1, (len(own), -1)).transpose(0, 1)
        shaping = statistics.contiguous(), softcap, head.softcap, float(settings.temperature), float(settings.beta)
        terms = self.divergences.new_zeros(2, statistics.shape[2])
        for logits, teacher_logits in zip(student, teacher, strict=False):
            terms += _block_terms(logits, teacher_logits, *shaping)
        if self.group:
            dist.all_reduce(terms, group=self.group)
        self.divergences[rows] = terms.sum(0)
        if settings.sft_alpha:
            self.cross_entropies[rows] = -statistics[2, 0]
        if self.grad is None or self.grad_hidden is None:
            return
        grad, grad_hidden = self.grad[rows], torch.zeros_like(self.hidden[rows], dtype=torch.float32)
        grad_logprobs = grad * -settings.sft_alpha if settings.sft_alpha else None
        for index, (logits, block) in enumerate(zip(student, self.blocks, strict=True)):
            columns = self._columns(rows, block)
            if index < len(teacher):
                gradient = _block_loss_gradient(
                    logits, teacher[index], *shaping, terms[0], grad, columns, grad_logprobs
                )
            else:
                gradient = block_gradient(
                    logits, columns, 1.0, softcap, statistics[2], grad * -settings.sft_alpha, None
                )
            self._project_back(rows, block, gradient, grad_hidden)
        self.grad_hidden[rows] = grad_hidden

    def _project_back(self, rows: slice, block: slice, gradient: Tensor, grad_hidden: Tensor) -> None:
        grad_hidden.add_(input_gradient(gradient, self.weight[block]))
        if self.grad_weight is not None:
            add_weight_gradient(self.grad_weight[block], gradient, self.hidden[rows])

    def _top_k(self, rows: slice, head: TeacherHead, k: int) -> TeacherTopK:
        """The best of each block, then of each rank, then of all."""

        def best(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
            logits, places = logits.topk(k)
            return logits, ids.gather(1, places)

        hidden = head.hidden[rows]
        logits = [hidden.new_full((len(hidden), k), -torch.inf)]
        ids = [torch.zeros_like(logits[0], dtype=torch.int64)]
        for block in self.shared:
            values, columns = linear(hidden, head.weight[block]).topk(min(k, block.stop - block.start), sorted=False)
            logits.append(values)
            ids.append(columns + (self.start + block.start))
        found = best(torch.cat(logits, 1), torch.cat(ids, 1))
        if self.group:
            found = best(*(gather_rows(each, self.group).transpose(0, 1).flatten(1) for each in found))
        return TeacherTopK(found[1], soft_capped(found[0], head.softcap))

    def _over_top_k(self, rows: slice, teacher: TeacherTopK) -> None:
        """The student needs k logits of a token, so it reads k rows of its weight in place of a projection."""
        hidden, settings = self.hidden[rows], self.settings
        present = (teacher.logprobs > -torch.inf) & (teacher.ids < self.vocab_size)
        own = teacher.ids - self.start
        owned, own = (own >= 0) & (own < len(self.weight)), own.clamp(0, len(self.weight) - 1)
        student = _picked_logits(hidden, self.weight, own, owned)
        if self.group:
            dist.all_reduce(student, group=self.group)
        self.divergences[rows], gradient = _top_k_loss(
            student,
            teacher.logprobs,
            present,
            self.projection.softcap,
            float(settings.temperature),
            float(settings.beta),
        )
        grad_hidden = None
        if self.grad is not None:
            gradient = gradient * owned * self.grad[rows, None]
            grad_hidden = _picked_input_gradient(gradient, self.weight, own)
        if self.grad_weight is not None:
            _add_rows(self.grad_weight, own.flatten(), (gradient[:, :, None] * hidden[:, None]).flatten(0, 1))
        if settings.sft_alpha:
            self._add_cross_entropy(rows, grad_hidden)
        if self.grad_hidden is not None and grad_hidden is not None:
            self.grad_hidden[rows] = grad_hidden

    def _add_cross_entropy(self, rows: slice, grad_hidden: Tensor | None) -> None:
        softcap = self.projection.softcap
        student = [linear(self.hidden[rows], self.weight[block]) for block in self.blocks]
        statistics = whole_statistics(self._statistics(rows, student, 1.0, softcap), self.group)
        self.cross_entropies[rows] = -statistics[0]
        if self.grad is None or grad_hidden is None:
            return
        grad = self.grad[rows] * -self.settings.sft_alpha
        for logits, block in zip(student, self.blocks, strict=True):
            gradient = block_gradient(logits, self._columns(rows, block), 1.0, softcap, statistics, grad, None)
            self._project_back(rows, block, gradient, grad_hidden)


class _WithGradients(torch.autograd.Function):
    """Ties a result to the operands whose gradients were taken along with it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, total: Tensor, grads: tuple[Tensor | None, ...]) -> Tensor:
        ctx.grads = grads
        return total.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads
        return *grads, None, None


def weighted_divergence(
    hidden: Tensor,
    weight: Tensor,
    projection: Projection,
    teacher: TeacherHead | TeacherTopK,
    settings: Divergence,
    targets: Tensor,
    weights: Tensor,
    grad: Tensor,
) -> DivergenceLoss:
    """The gradient of `hidden` covers this rank's shard only: the caller sums it over the group.

    Args:
        projection: The student's. The temperature is that of `settings`.
        grad: The gradient that backward will bring to the total. It is applied now, while the logits exist, and what
            backward really brings is not read; so the loss must be linear in the total.
    """
    trains = torch.is_grad_enabled()
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        grad_losses = (weights * grad).float() if trains else None
        chunks = _Chunks(hidden, weight, projection, teacher, settings, targets, grad_losses)
        chunks.run()
        losses = chunks.divergences + settings.sft_alpha * chunks.cross_entropies
        total = (losses * weights).sum(dtype=torch.float64)
    if trains:
        grads = chunks.grad_hidden, handed_to_autograd(chunks.grad_weight, weight)
        total = _WithGradients.apply(hidden, weight, total, grads)
    return DivergenceLoss(total, chunks.divergences, chunks.cross_entropies if settings.sft_alpha else None)
