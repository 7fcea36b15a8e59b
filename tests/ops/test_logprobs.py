import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swift_megatron.ops.logprobs import Projection, token_logprobs
from swift_megatron.ops.sizes import CHUNK_ELEMENTS, VOCAB_BLOCK_ROWS
from tests.ops.cases import check_entropy, check_single_projection
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_values_and_gradients_match_float64_under_autocast_masks_chunks_and_shifted_logits(tp, device):
    assert run_ranks(tp, check_entropy, device, cuda=device == "cuda") == [96] * tp


@pytest.mark.parametrize("tp", [1, 2])
def test_a_linear_loss_projects_nothing_in_backward(tp):
    assert run_ranks(tp, check_single_projection) == [[]] * tp


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_round_the_logits_and_nothing_after(dtype):
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(9, 16).to(dtype), torch.randn(500, 16).to(dtype), torch.arange(9)
    logprobs, entropy = token_logprobs(hidden, weight, targets, Projection(500), "metric")
    exact = (hidden @ weight.t()).double().log_softmax(-1)
    torch.testing.assert_close(logprobs.double(), exact.diagonal(), rtol=1e-6, atol=1e-5)
    torch.testing.assert_close(entropy.double(), -(exact.exp() * exact).sum(-1), rtol=1e-6, atol=1e-5)


def test_soft_capped_logits_match_float64_in_values_entropy_and_gradients():
    torch.manual_seed(0)
    operands, targets, grads = (torch.randn(9, 16), torch.randn(50, 16)), torch.arange(9), torch.randn(2, 9)
    ours = [each.clone().requires_grad_() for each in operands]
    exact = [each.double().requires_grad_() for each in operands]
    projection = Projection(50, temperature=0.7, chunk_tokens=4, softcap=3.0)
    actual = torch.stack(token_logprobs(*ours, targets, projection, "loss"))
    log_p = (3 * torch.tanh(exact[0] @ exact[1].t() / 3) / 0.7).log_softmax(-1)
    expected = torch.stack([log_p.diagonal(), -(log_p.exp() * log_p).sum(-1)])
    for result in (actual, expected):
        (result * grads).sum().backward()
    pairs = [actual, *(each.grad for each in ours)], [expected, *(each.grad for each in exact)]
    torch.testing.assert_close(*pairs, rtol=1e-5, atol=1e-5, check_dtype=False)


def _saved_bytes(entropy):
    sizes = []
    hidden, weight = torch.randn(40, 8, requires_grad=True), torch.randn(300, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.untyped_storage().nbytes()), lambda x: x):
        token_logprobs(hidden, weight, torch.arange(40), Projection(300, chunk_tokens=2), entropy)
    return sum(sizes)


@pytest.mark.parametrize(("chunk", "projections"), [(None, 0), (10, 3)])
def test_backward_projects_every_chunk_but_the_last_again(chunk, projections):
    hidden = torch.randn(40, 8, requires_grad=True)
    logprobs, _ = token_logprobs(hidden, torch.randn(300, 8), torch.arange(40), Projection(300, chunk_tokens=chunk))
    with torch.profiler.profile() as profiler:
        logprobs.sum().backward()
    assert [event.name for event in profiler.events()].count("aten::linear") == projections


def test_backward_keeps_one_chunk_of_logits_and_nothing_for_a_logged_entropy():
    assert _saved_bytes("metric") == _saved_bytes("none") < _saved_bytes("loss") < 40 * 300


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements] + [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)])
        return result


@pytest.mark.parametrize("tokens", [1000, 8000])
def test_no_tensor_grows_with_tokens_times_a_150k_vocabulary(tokens, monkeypatch):
    # Meta tensors have shapes and no data, so the real sizes cost nothing.
    monkeypatch.setitem(CHUNK_ELEMENTS, "meta", CHUNK_ELEMENTS["cpu"])
    monkeypatch.setitem(VOCAB_BLOCK_ROWS, "meta", None)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext())
    hidden, weight = (torch.empty(rows, 8, device="meta", requires_grad=True) for rows in (tokens, 150_000))
    targets = torch.empty(tokens, dtype=torch.int64, device="meta")
    with LargestTensor() as largest:
        sum(token_logprobs(hidden, weight, targets, Projection(150_000), "loss")).sum().backward()
    assert 150_000 < largest.elements <= CHUNK_ELEMENTS["cpu"]
