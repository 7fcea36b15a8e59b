"""From logits to tokens, in fp32 and with no read by the host on a GPU.

A sample inverts the distribution at a given uniform number, so no generator is involved. Filters only set a cutoff:
ids stay in their own order, so the result does not depend on how a device sorts equal probabilities.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.utils.compiled import compiled_on_cuda

# Ids whose probabilities are summed together before any running sum is taken.
BLOCK = 256
# The bits of an fp32 number between 0 and 1. Read as an integer they keep its order.
_PROBABILITY_BITS = 30


def sample(logits: Tensor, uniforms: Tensor, history: Tensor | None, params: SamplingParams) -> Tensor:
    """[2, n] next tokens, and their log-probs after temperature alone. fp32 holds every id below 2^24 exactly.

    Args:
        logits: [n, vocabulary].
        uniforms: [n] fp64 numbers in (0, 1].
        history: [n, any] ids that the repetition penalty applies to; None without a penalty.
    """
    logits = logits.float() / (params.temperature or 1.0)
    scores = logits[:, : params.vocab_size]
    if history is not None:
        seen, penalty = scores.gather(1, history), params.repetition_penalty
        scores = scores.scatter(1, history, torch.where(seen < 0, seen * penalty, seen / penalty))
    if params.banned_ids:
        scores = scores.clone()
        # One at a time, because a graph cannot take a list from the host.
        for banned in params.banned_ids:
            scores[:, banned : banned + 1].fill_(-torch.inf)
    if params.temperature == 0:
        tokens = scores.argmax(1, keepdim=True)
    elif scores.is_cpu and 0 < params.top_k < scores.shape[1]:
        ids = _top_k_candidates(scores, params.top_k)
        tokens = ids.gather(1, _choose(scores.gather(1, ids), uniforms, params))
    else:
        tokens = _choose(scores, uniforms, params)
    return _with_log_probs(logits, tokens)


def _top_k_candidates(scores: Tensor, top_k: int) -> Tensor:
    """Ascending ids, among them all that top-k keeps. How many tie is a read, which only a CPU has for free."""
    values, ids = scores.topk(min(2 * top_k, scores.shape[1]))
    last_kept = values[:, top_k - 1 : top_k]
    if (values[:, -1:] == last_kept).any():
        ids = scores.topk(int((scores >= last_kept).sum(1).max())).indices
    return ids.sort().values


def _choose(scores: Tensor, uniforms: Tensor, params: SamplingParams) -> Tensor:
    probs = scores.softmax(1)
    return _invert_cdf(probs, _cutoff(probs, params), uniforms[:, None])


@compiled_on_cuda
def _with_log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    return torch.stack([tokens[:, 0].float(), logits.log_softmax(1).gather(1, tokens)[:, 0]])


def _cutoff(probs: Tensor, params: SamplingParams) -> Tensor | None:
    """[n, 1] the lowest probability that top-k and top-p keep."""
    if 0 < params.top_k < probs.shape[1]:
        likeliest = probs.topk(params.top_k).values
        if params.top_p >= 1:
            return likeliest[:, -1:]
        return _cutoff_among(likeliest, params.top_p * _total_from(probs, likeliest[:, -1:]))
    if params.top_p >= 1:
        return None
    if probs.is_cuda:
        return search_cutoff(probs, params.top_p)
    # Ids below this floor hold less than 1 - top_p together. A CPU can count the others for free, and sort only those.
    floor = (1 - params.top_p) / probs.shape[1]
    return _cutoff_among(probs.topk(max(1, int((probs >= floor).sum(1).max()))).values, params.top_p)


def _cutoff_among(descending: Tensor, wanted: Tensor | float) -> Tensor:
    too_few = (descending.cumsum(1) < wanted).sum(1, keepdim=True)
    return descending.gather(1, too_few.clamp_(max=descending.shape[1] - 1))


def search_cutoff(probs: Tensor, top_p: float) -> Tensor:
    """[n, 1] the highest number such that the probabilities from it up hold `top_p`, found two bits at a time."""
    wanted = top_p * probs.sum(1, keepdim=True)
    bits = torch.zeros_like(wanted, dtype=torch.int32)
    for shift in reversed(range(0, _PROBABILITY_BITS, 2)):
        # Inductor would pass a Python int in 64 bits, which cannot be viewed as a float32.
        bits = _raise_cutoff(probs, wanted, bits, bits.new_full((1,), 1 << shift))
    # Only a top_p of 0 passes the likeliest id.
    return torch.minimum(bits.view(torch.float32), probs.amax(1, keepdim=True))


@compiled_on_cuda
def _raise_cutoff(probs: Tensor, wanted: Tensor, bits: Tensor, stride: Tensor) -> Tensor:
    raised = bits
    for multiple in (1, 2, 3):
        candidate = bits + multiple * stride
        raised = torch.where(_total_from(probs, candidate.view(torch.float32)) >= wanted, candidate, raised)
    return raised


def _total_from(probs: Tensor, cutoff: Tensor) -> Tensor:
    return torch.where(probs >= cutoff, probs, 0.0).sum(1, keepdim=True)


def _invert_cdf(probs: Tensor, cutoff: Tensor | None, uniforms: Tensor) -> Tensor:
    """[n, 1] ids: first the block, then the id within it.

    One fp32 running sum over the vocabulary would stand still at every id below 3e-8 and so never pick it. The two
    short ones here are fp64, at the cost of about a thousand numbers a row.
    """
    blocks, totals = _in_blocks(probs, cutoff)
    ends = totals.cumsum(1, dtype=torch.float64)
    target = uniforms * ends[:, -1:]
    block = _first_to_reach(ends, target)
    start, end = F.pad(ends, (1, 0)).gather(1, block), ends.gather(1, block)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0].cumsum(1, dtype=torch.float64)
    place = _first_to_reach(inside, (target - start) / (end - start) * inside[:, -1:])
    return (block * BLOCK + place).clamp_(max=probs.shape[1] - 1)


@compiled_on_cuda
def _in_blocks(probs: Tensor, cutoff: Tensor | None) -> tuple[Tensor, Tensor]:
    kept = probs if cutoff is None else torch.where(probs >= cutoff, probs, 0.0)
    blocks = F.pad(kept, (0, -kept.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    return blocks, blocks.sum(2)


def _first_to_reach(ascending: Tensor, target: Tensor) -> Tensor:
    # Only NaN can fall past the end; its log-prob then stops the run.
    return torch.searchsorted(ascending, target).clamp_(max=ascending.shape[1] - 1)
