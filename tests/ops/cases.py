"""The ops against float64, on whatever ranks and device the caller has."""

import itertools
from unittest import mock

import torch
import torch.distributed as dist

from swift_megatron.ops.logprobs import Projection, token_logprobs, weighted_logprob
from swift_megatron.ops.sizes import VOCAB_BLOCK_ROWS

VOCABULARY, TOKENS, WIDTH = 101, 23, 16


def dense_attention(query, key, value, visible, scale, sinks=None, softcap=None):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def _operands(device, offset=0.0):
    """Multiples of 1/8, so that the logits are exact in fp32 whatever constant is added to them."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randint(-8, 9, (rows, WIDTH), generator=generator) / 8 for rows in (TOKENS, VOCABULARY))
    hidden[:, 0], weight[:, 0] = 1, offset
    targets = torch.randint(VOCABULARY, (TOKENS,), generator=generator)
    targets[:2] = torch.tensor([0, VOCABULARY - 1])
    return [tensor.to(device) for tensor in (hidden, weight, targets, *torch.randn(2, TOKENS, generator=generator))]


def _shard(weight):
    """This rank's rows. The padding is large, so it would show if it took any probability."""
    world = dist.get_world_size()
    return torch.cat([weight, weight.new_full((-VOCABULARY % world, WIDTH), 9.0)]).chunk(world)[dist.get_rank()].clone()


def _exact(hidden, weight, targets, temperature):
    hidden, weight = (tensor.detach().double().requires_grad_() for tensor in (hidden, weight))
    log_p = (hidden @ weight.t() / temperature).log_softmax(-1)
    return hidden, weight, log_p.gather(1, targets[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def _assert_gradients(hidden, shard, exact_hidden, exact_weight):
    dist.all_reduce(hidden.grad)
    # Column 0 carries the constant, whose gradient is rounding times that constant.
    torch.testing.assert_close(hidden.grad[:, 1:].double(), exact_hidden.grad[:, 1:], rtol=1e-5, atol=1e-5)
    expected = torch.where(_shard(torch.zeros_like(exact_weight)) == 0, _shard(exact_weight.grad), 0)
    torch.testing.assert_close(shard.grad.double(), expected, rtol=1e-5, atol=1e-5)


def check_entropy(device_type):
    with mock.patch.dict(VOCAB_BLOCK_ROWS, {device_type: 24}):
        in_blocks = _check_entropy(device_type)
    return in_blocks + _check_entropy(device_type)


def _check_entropy(device_type):
    device = torch.device("cuda", dist.get_rank()) if device_type == "cuda" else torch.device("cpu")
    checked = 0
    for autocast, masked, use, chunk, offset in itertools.product(
        (None, torch.bfloat16, torch.float16), (False, True), ("metric", "loss"), (5, None), (0.0, 4096.0)
    ):
        hidden, weight, targets, grad_logprobs, grad_entropy = _operands(device, offset)
        if masked:
            grad_logprobs[::3] = grad_entropy[::3] = 0
        shard = _shard(weight).requires_grad_()
        projection = Projection(VOCABULARY, dist.group.WORLD, temperature=0.5, chunk_tokens=chunk)
        with torch.autocast(device_type, autocast, enabled=autocast is not None):
            logprobs, entropy = token_logprobs(hidden.requires_grad_(), shard, targets, projection, use)
            assert logprobs.dtype == entropy.dtype == torch.float32
            assert entropy.requires_grad == (use == "loss")
            (logprobs * grad_logprobs + entropy * grad_entropy).sum().backward()
        exact_hidden, exact_weight, exact_logprobs, exact_entropy = _exact(hidden, weight, targets, 0.5)
        (exact_logprobs * grad_logprobs + exact_entropy * grad_entropy * (use == "loss")).sum().backward()
        torch.testing.assert_close(logprobs.double(), exact_logprobs, rtol=1e-6, atol=1e-5)
        torch.testing.assert_close(entropy.double(), exact_entropy, rtol=1e-6, atol=1e-5)
        _assert_gradients(hidden, shard, exact_hidden, exact_weight)
        checked += 1
    return checked


@mock.patch.dict(VOCAB_BLOCK_ROWS, cpu=24)
def check_single_projection():
    hidden, weight, targets, weights, _ = _operands("cpu")
    shard = _shard(weight).requires_grad_()
    projection = Projection(VOCABULARY, dist.group.WORLD, chunk_tokens=5)
    total = weighted_logprob(hidden.requires_grad_(), shard, targets, weights, projection, torch.tensor(-0.5))
    with torch.profiler.profile() as profiler:
        (-0.5 * total).backward()
    exact_hidden, exact_weight, exact_logprobs, _ = _exact(hidden, weight, targets, 1.0)
    (-0.5 * exact_logprobs * weights).sum().backward()
    torch.testing.assert_close(total, (exact_logprobs * weights).sum(), rtol=1e-6, atol=1e-5)
    _assert_gradients(hidden, shard, exact_hidden, exact_weight)
    return [event.name for event in profiler.events() if event.name in ("aten::mm", "aten::addmm_")]
