"""The chance that one of k completions of a prompt is right (Chen et al., 2021)."""

import math

import numpy as np

from swift_megatron.algorithms.advantages import Array

# Weighted rewards such as 0.7 + 0.2 + 0.1 fall short of 1 by a rounding.
_PASSING_REWARD = 1 - 1e-9


def pass_at_k(rewards: Array, k: int) -> float:
    """The unbiased estimate from [n] total rewards, 1 - C(n - c, k) / C(n, k), where c of them are at least 1.

    A missing reward is no pass. If all are missing, the prompt was not scored and the result is NaN.
    """
    if np.isnan(rewards).all():
        return math.nan
    failed = len(rewards) - int((rewards >= _PASSING_REWARD).sum())
    subsets = math.comb(len(rewards), k)
    return (subsets - math.comb(failed, k)) / subsets
