"""What each rank runs for tests/ops/test_divergence.py."""

import itertools
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

from swift_megatron.ops.divergence import Divergence, TeacherHead, TeacherTopK, aligned_head, weighted_divergence
from swift_megatron.ops.logprobs import Projection
from swift_megatron.ops.sizes import VOCAB_BLOCK_ROWS

TOKENS, GRAD = 11, 0.37


class Model(NamedTuple):
    hidden: torch.Tensor
    weight: torch.Tensor
    softcap: float | None = None

    @classmethod
    def random(cls, vocab_size, width, softcap=None):
        return cls(torch.randn(TOKENS, width), torch.randn(vocab_size, width) / 2, softcap)

    def logits(self):
        logits = self.hidden.double() @ self.weight.double().t()
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def trainable(self):
        return Model(self.hidden.clone().requires_grad_(), self.weight.clone().requires_grad_(), self.softcap)


def formula(student_logits, teacher_logits, beta, temperature):
    q, p = (student_logits / temperature).softmax(-1), (teacher_logits / temperature).softmax(-1)

    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    if beta in (0, 1):
        return kl(q, p) if beta else kl(p, q)
    mixture = beta * p + (1 - beta) * q
    return beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)


def expected(student, teacher, settings, targets, weights, divergence=formula):
    student = student.trainable()
    logits, shared = student.logits(), min(len(student.weight), len(teacher.weight))
    compared = logits[:, :shared], teacher.logits()[:, :shared]
    if settings.top_k:
        ids = compared[1].topk(min(settings.top_k, shared)).indices
        compared = [each.gather(1, ids) for each in compared]
    divergences = divergence(*compared, settings.beta, settings.temperature)
    cross_entropies = F.cross_entropy(logits, targets, reduction="none")
    total = ((divergences + settings.sft_alpha * cross_entropies) * weights).sum()
    (total * GRAD).backward()
    return total, divergences, cross_entropies if settings.sft_alpha else None, student.hidden.grad, student.weight.grad


def _shard(weight, group):
    """Padding rows hold large values, which show if they take part."""
    ranks, rank = (group.size(), group.rank()) if group else (1, 0)
    return F.pad(weight, (0, 0, 0, -len(weight) % ranks), value=9.0).chunk(ranks)[rank].clone()


def actual(student, teacher, settings, targets, weights, group=None, device="cpu"):
    """`teacher` is a `Model` or a `TeacherTopK`."""
    hidden = student.hidden.to(device, copy=True).requires_grad_()
    weight = _shard(student.weight, group).to(device).requires_grad_()
    if isinstance(teacher, Model):
        head = _shard(teacher.weight, group).to(device)
        if group:
            head = aligned_head(head, len(teacher.weight), len(weight) * group.size(), group)
        teacher = TeacherHead(teacher.hidden.to(device), head, len(teacher.weight), teacher.softcap)
    else:
        teacher = TeacherTopK(*(each.to(device) for each in teacher))
    projection = Projection(len(student.weight), group, chunk_tokens=4, softcap=student.softcap)
    operands = targets.to(device), weights.to(device), torch.tensor(GRAD, device=device)
    result = weighted_divergence(hidden, weight, projection, teacher, settings, *operands)
    with torch.no_grad():
        evaluated = weighted_divergence(hidden, weight, projection, teacher, settings, *operands)
    torch.testing.assert_close(evaluated, result)
    (result.total * GRAD).backward()
    grad_weight = weight.grad
    if group:
        dist.all_reduce(hidden.grad, group=group)
        shards = [torch.empty_like(weight) for _ in range(group.size())]
        dist.all_gather(shards, weight.grad, group=group)
        grad_weight = torch.cat(shards)
    assert not grad_weight[len(student.weight) :].any()
    return *result, hidden.grad, grad_weight[: len(student.weight)]


def assert_same(ours, theirs, case=""):
    torch.testing.assert_close(
        ours, theirs, rtol=1e-5, atol=1e-5, check_dtype=False, check_device=False, msg=lambda text: f"{case}: {text}"
    )


def problem(student_vocab=41, teacher_vocab=41, softcaps=(None, None)):
    torch.manual_seed(0)
    models = Model.random(student_vocab, 8, softcaps[0]), Model.random(teacher_vocab, 16, softcaps[1])
    # Every target that only the student's head has comes up, and one token has no weight.
    targets = student_vocab - 1 - torch.arange(TOKENS) * 3
    return *models, targets, torch.rand(TOKENS) * (torch.arange(TOKENS) != 2)


def check_against_float64(device):
    """Returns how many cases ran. Under TP 2, a teacher with 17 ids leaves the second rank none to compare."""
    group = dist.group.WORLD
    if device == "cpu":
        vocabularies, softcaps = [(41, 41), (41, 64), (48, 37), (41, 17)], [(None, None), (3.0, 5.0)]
        kinds = list(itertools.product([0, 0.3, 1], [0.9], [None, 5, 30], [0, 0.4]))
    else:
        # Each kind of call is compiled anew.
        vocabularies, softcaps = [(48, 37)], [(3.0, 5.0)]
        kinds = [(0, 0.9, None, 0), (0.3, 0.9, None, 0.4), (1, 0.9, None, 0), (0.3, 0.9, 5, 0.4)]
    cases = list(itertools.product(vocabularies, softcaps, kinds))
    with mock.patch.dict(VOCAB_BLOCK_ROWS, cpu=16):
        for case in cases:
            (student, teacher, *rest), settings = problem(*case[0], case[1]), Divergence(*case[2])
            oracle = expected(student, teacher, settings, *rest)
            assert_same(actual(student, teacher, settings, *rest, group, device), oracle, case)
            if settings.top_k:
                logprobs, ids = teacher.logits()[:, : min(case[0])].log_softmax(-1).topk(min(settings.top_k, *case[0]))
                served = TeacherTopK(ids, logprobs.float())
                assert_same(actual(student, served, settings, *rest, group, device), oracle, case)
    return len(cases)
