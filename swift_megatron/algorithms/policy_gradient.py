"""The terms of GRPO's and PPO's losses. All tensors are [n], one entry for each policy token of a pack."""

import torch
from torch import Tensor

from swift_megatron.algorithms.sequences import Sequences
from swift_megatron.utils.metrics import Metric, maximum, mean, minimum

# exp(20) is far past any clip, and its gradient is still finite.
LOG_RATIO_LIMIT = 20.0


def importance_ratio(logprobs: Tensor, old: Tensor, sequences: Sequences, level: str) -> Tensor:
    """Each token's probability ratio, or its sequence's geometric mean of them (GSPO; Zheng et al., 2025)."""
    log_ratio = logprobs.double() - old
    if level != "token":
        shared = sequences.spread(sequences.mean(log_ratio))
        log_ratio = shared if level == "sequence" else shared.detach() + log_ratio - log_ratio.detach()
    return log_ratio.clamp(max=LOG_RATIO_LIMIT).exp()


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimate of the KL from the policy to the reference, which is never negative."""
    log_ratio = (reference - logprobs.double()).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return (log_ratio.expm1() - log_ratio).clamp(max=10)


def near_sampler(logprobs: Tensor, sampled: Tensor, advantages: Tensor, sequences: Sequences, delta: float) -> Tensor:
    """False on sequences with a negative advantage that the policy has already moved more than `delta` away from."""
    drift = sequences.mean((sampled - logprobs.detach()).nan_to_num(nan=0.0))
    return (advantages >= 0) | sequences.spread(drift <= delta)


def discounted_future(values: Tensor, sequences: Sequences, gamma: float) -> Tensor:
    """Each token's value plus those after it in its sequence, each times `gamma` to the power of its distance."""
    sums, reach = values.clone(), 1
    # Each round doubles how far the sums reach, and no power of gamma is ever divided by.
    while reach < len(sums):
        same = sequences.index[reach:] == sequences.index[:-reach]
        sums[:-reach] += torch.where(same, gamma**reach * sums[reach:], 0)
        reach *= 2
    return sums


def clipped_value_loss(values: Tensor, old: Tensor, returns: Tensor, *, clip: float) -> tuple[Tensor, Tensor]:
    """Half the larger squared error of the free and the clipped value, and where the clipped one is larger."""
    free = (values.double() - returns).square()
    held = (values.double().clamp(old - clip, old + clip) - returns).square()
    return torch.maximum(free, held) / 2, held > free


@torch.no_grad()
def clip_metrics(
    ratio: Tensor, advantages: Tensor, kept: Tensor, sequences: Sequences, *, low: float, high: float
) -> dict[str, Metric]:
    below, above = (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)
    counted = sequences.sum(kept) > 0
    return {
        "clip_ratio/low_mean": mean(below, kept),
        "clip_ratio/high_mean": mean(above, kept),
        "clip_ratio/region_mean": mean(below | above, kept),
        "clip_ratio/low_min": minimum(sequences.mean(below), counted),
        "clip_ratio/high_max": maximum(sequences.mean(above), counted),
    }
