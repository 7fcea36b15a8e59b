import contextlib
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from swift_megatron.ops import divergence
from swift_megatron.ops.divergence import Divergence, TeacherHead, TeacherTopK, weighted_divergence
from swift_megatron.ops.logprobs import Projection
from swift_megatron.ops.sizes import DIVERGENCE_CHUNK_ELEMENTS, VOCAB_BLOCK_ROWS
from tests.ops.divergence_cases import GRAD, TOKENS, actual, assert_same, check_against_float64, expected, problem
from tests.support.ranks import run_ranks


@pytest.mark.medium
@pytest.mark.parametrize("tp", [1, 2])
def test_values_and_gradients_match_float64_with_unequal_vocabularies_softcaps_and_top_k(tp):
    assert run_ranks(tp, check_against_float64, "cpu") == [144] * tp


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 2])
def test_the_fused_kernels_match_float64(tp):
    assert run_ranks(tp, check_against_float64, "cuda", cuda=True) == [4] * tp


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_the_kernels_that_cuda_compiles_trace_whole(beta):
    torch.manual_seed(0)
    compared = *torch.randn(2, 7, 20).bfloat16(), torch.rand(3, 4, 7), 3.0, None, 0.9, beta
    for kernel, arguments in (
        (divergence._block_terms, compared),
        (divergence._block_loss_gradient, (*compared, *torch.randn(2, 7), torch.arange(7), torch.randn(7))),
        (divergence._top_k_loss, (*torch.randn(2, 7, 5), torch.rand(7, 5) > 0.2, 3.0, 0.9, beta)),
    ):
        traced = torch.compile(kernel.__wrapped__, dynamic=True, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(traced(*arguments), kernel(*arguments))


@pytest.mark.medium
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_values_and_gradients_match_trl(beta):
    from trl.experimental.gkd import GKDTrainer

    def by_trl(student_logits, teacher_logits, beta, temperature):
        return GKDTrainer.generalized_jsd_loss(
            student_logits, teacher_logits, beta=beta, temperature=temperature, reduction="none"
        ).sum(-1)

    (student, teacher, *rest), settings = problem(), Divergence(beta, 0.9)
    assert_same(actual(student, teacher, settings, *rest), expected(student, teacher, settings, *rest, by_trl))


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_probabilities_that_underflow_change_nothing(beta):
    student, teacher, *rest = problem()
    student, teacher = (
        each._replace(hidden=each.hidden.round() * 16, weight=each.weight.round()) for each in (student, teacher)
    )
    assert not teacher.logits().float().softmax(-1).all()
    ours, theirs = (side(student, teacher, Divergence(beta), *rest) for side in (actual, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_empty_places_and_ids_beyond_the_students_head_are_left_out(beta):
    (student, teacher, *rest), settings = problem(), Divergence(beta, 0.9, top_k=4)
    logprobs, ids = teacher.logits().float().log_softmax(-1).topk(4)
    ids = torch.cat([ids, torch.tensor([[0, 99]]).expand(TOKENS, 2)], 1)
    logprobs = torch.cat([logprobs, torch.tensor([[-torch.inf, -0.1]]).expand(TOKENS, 2)], 1)
    ours = actual(student, TeacherTopK(ids, logprobs), settings, *rest)
    assert_same(ours, expected(student, teacher, settings, *rest))


@pytest.mark.parametrize("top_k", [None, 5])
def test_the_heads_gradient_is_added_to_main_grad(top_k):
    (student, teacher, targets, weights), settings = problem(), Divergence(0.3, top_k=top_k, sft_alpha=0.4)
    hidden, weight, _ = student.trainable()
    weight.main_grad = torch.ones_like(weight)
    head = TeacherHead(teacher.hidden, teacher.weight, 41)
    weighted_divergence(
        hidden, weight, Projection(41), head, settings, targets, weights, torch.tensor(GRAD)
    ).total.backward()
    assert weight.grad is None
    assert_same(weight.main_grad - 1, expected(student, teacher, settings, targets, weights)[-1])


def test_a_bf16_main_grad_loses_nothing_of_an_id_that_is_in_every_tokens_top_k():
    tokens, weight = 2048, torch.zeros(5, 2, requires_grad=True)
    weight.main_grad = torch.zeros(5, 2, dtype=torch.bfloat16)
    teacher = TeacherTopK(torch.tensor([[3, 1]] * tokens), torch.tensor([[0.75, 0.25]] * tokens).log())
    operands = torch.zeros(tokens, dtype=torch.int64), torch.ones(tokens), torch.ones(())
    weighted_divergence(torch.ones(tokens, 2), weight, Projection(5), teacher, Divergence(0), *operands)
    assert weight.main_grad[:, 0].tolist() == [0, 512, 0, -512, 0]


@pytest.mark.parametrize("top_k", [None, 5])
def test_no_tokens_give_a_loss_of_zero_that_backward_can_start_from(top_k):
    hidden, weight = torch.zeros(0, 8, requires_grad=True), torch.ones(41, 8, requires_grad=True)
    head, nothing = TeacherHead(torch.zeros(0, 4), torch.ones(41, 4), 41), torch.zeros(0)
    settings = Divergence(0.5, top_k=top_k, sft_alpha=1)
    loss = weighted_divergence(hidden, weight, Projection(41), head, settings, nothing.long(), nothing, torch.ones(()))
    loss.total.backward()
    assert loss.total == 0 and hidden.grad.shape == (0, 8) and not weight.grad.any()


@pytest.mark.parametrize(("top_k", "sft_alpha", "student_matmuls"), [(None, 0, 3), (None, 1, 3), (5, 0, 0), (5, 1, 3)])
def test_each_model_projects_a_token_at_most_once(top_k, sft_alpha, student_matmuls):
    student, teacher, targets, weights = problem()
    hidden, weight, _ = student.trainable()
    head, settings = TeacherHead(teacher.hidden, teacher.weight, 41), Divergence(0.3, 0.9, top_k, sft_alpha)
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        projection = Projection(41, chunk_tokens=4)
        weighted_divergence(
            hidden, weight, projection, head, settings, targets, weights, torch.ones(())
        ).total.backward()
    assert counter.get_total_flops() == 2 * TOKENS * 41 * (16 + 8 * student_matmuls)


class PeakBytes(TorchDispatchMode):
    """The most bytes that results of operations have held at once."""

    def __init__(self, *existing):
        super().__init__()
        self.peak, self.held, self.seen = 0, 0, weakref.WeakSet(each.untyped_storage() for each in existing)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if storage not in self.seen:
                self.seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.held += nbytes
        self.peak = max(self.peak, self.held)


@pytest.mark.medium
def test_8000_tokens_of_a_150k_vocabulary_take_under_a_tenth_of_the_full_logits(monkeypatch):
    # Meta tensors have shapes and no data, so the real sizes cost nothing. Whole shards take more room than blocks do.
    monkeypatch.setitem(DIVERGENCE_CHUNK_ELEMENTS, "meta", DIVERGENCE_CHUNK_ELEMENTS["cpu"])
    monkeypatch.setitem(VOCAB_BLOCK_ROWS, "meta", None)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext())
    tokens, vocab = 8000, 150_000
    with torch.device("meta"):
        hidden, weight = (torch.empty(rows, 1024, requires_grad=True) for rows in (tokens, vocab))
        weight.main_grad = torch.empty_like(weight)
        head = TeacherHead(torch.empty(tokens, 2048), torch.empty(vocab, 2048), vocab)
        operands = torch.empty(tokens, dtype=torch.int64), torch.empty(tokens), torch.ones(())
    with PeakBytes(hidden, weight, weight.main_grad, head.hidden, head.weight) as memory:
        weighted_divergence(hidden, weight, Projection(vocab), head, Divergence(0.5, 0.9), *operands).total.backward()
    assert 2 * DIVERGENCE_CHUNK_ELEMENTS["cpu"] * 4 < memory.peak < 2 * tokens * vocab * 4 / 10
