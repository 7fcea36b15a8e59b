"""From rewards to advantages, over a whole rollout, in float64. NaN stands for a missing reward throughout."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def total_rewards(rewards: Array, weights: Array) -> Array:
    """[...] weighted sums of [..., functions] rewards; missing only where every function's is."""
    return np.where(np.isnan(rewards).all(-1), np.nan, np.nansum(rewards * weights, axis=-1))


def centre(values: Array, axis: int | None) -> tuple[Array, Array]:
    """Deviations from the mean, 0 where missing, and the standard deviation with n - 1, 0 for fewer than two values."""
    present = ~np.isnan(values)
    count = present.sum(axis, keepdims=True)
    # Measured from the largest value, equal rewards deviate by exactly 0; their mean may be off by a rounding.
    shifted = np.where(present, values - np.where(present, values, -np.inf).max(axis, keepdims=True), 0.0)
    deviations = np.where(present, shifted - shifted.sum(axis, keepdims=True) / np.maximum(count, 1), 0.0)
    return deviations, np.sqrt(np.square(deviations).sum(axis, keepdims=True) / np.maximum(count - 1, 1))


def group_advantages(rewards: Array, weights: Array, penalty: Array, *, estimator: str, scale: str) -> Array:
    """[groups, size] advantages.

    Args:
        rewards: [groups, size, rewards].
        weights: [rewards].
        penalty: [groups, size] taken off each completion's total reward.
    """
    totals = total_rewards(rewards, weights) - penalty
    present = ~np.isnan(totals)
    if scale == "gdpo":
        deviations, std = centre(rewards, axis=1)
        summed = (deviations / (std + 1e-8) * weights).sum(-1) - centre(penalty, axis=1)[0]
        deviations, std = centre(np.where(present, summed, np.nan), axis=None)
        return deviations / (std + 1e-8)
    advantages, _ = centre(totals, axis=1)
    if estimator == "rloo":
        size = present.sum(1, keepdims=True)
        advantages = advantages * size / np.maximum(size - 1, 1)
    if scale == "none":
        return advantages
    measured = np.where(present, advantages, np.nan) if estimator == "reinforce_plus_plus" else totals
    return advantages / (centre(measured, axis=1 if scale == "group" else None)[1] + 1e-4)


def real_terms(scores: Array, positive: NDArray[np.bool_], groups: NDArray[np.int64]) -> tuple[Array, Array]:
    """REAL (arXiv:2602.05630): each completion's equal share of its group's loss, and the loss's slope in its score.

    A group's loss is ln(1 + sum e^-s over its positives) + ln(1 + sum e^s over the others), or 0 if it lacks either.
    """
    shares, slopes, signs = np.zeros_like(scores), np.zeros_like(scores), np.where(positive, -1.0, 1.0)
    for group in np.intersect1d(groups[positive], groups[~positive]):
        members = groups == group
        for side in (members & positive, members & ~positive):
            logits = signs[side] * scores[side]
            loss = np.logaddexp.reduce(logits, initial=0.0)
            shares[members] += loss / members.sum()
            slopes[side] = signs[side] * np.exp(logits - loss)
    return shares, slopes


def generalised_advantages(rewards: Array, values: Array, *, gamma: float, lam: float) -> Array:
    """GAE (Schulman et al., 2015) for one sequence's [n] rewards and values; nothing follows its last token."""
    errors = rewards + gamma * np.append(values[1:], 0.0) - values
    advantages, later = np.empty_like(errors), 0.0
    for index in reversed(range(len(errors))):
        advantages[index] = later = errors[index] + gamma * lam * later
    return advantages


def moments(values: Array) -> tuple[int, float, float]:
    """The count, the mean and the sum of squared deviations: what `whitening` needs to know of one sequence."""
    mean = values.mean() if len(values) else 0.0
    return len(values), mean, np.square(values - mean).sum()


def whitening(sequences: Sequence[tuple[int, float, float]]) -> tuple[float, float]:
    """The shift and the divisor that standardise all values of these sequences, if there are at least two."""
    counts, means, squares = np.reshape(sequences, (-1, 3)).T
    if counts.sum() < 2:
        return 0.0, 1.0
    mean = (counts * means).sum() / counts.sum()
    return mean, np.sqrt((squares + counts * np.square(means - mean)).sum() / (counts.sum() - 1) + 1e-8)
