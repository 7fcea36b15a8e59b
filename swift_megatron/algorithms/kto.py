"""KTO (Ethayarajh et al., 2024): learning from completions that are only marked desirable or not."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


def kto_loss(log_ratio: Tensor, desirable: Tensor, baseline: Tensor | float, *, beta: float) -> Tensor:
    """[rows] unweighted losses between 0 and 1. With a baseline of 0 this is `apo_zero_unpaired`.

    Args:
        log_ratio: [rows] policy minus reference log-prob, summed over the completion.
        desirable: [rows] bool.
        baseline: The KL estimate, without gradient.
    """
    gain = beta * (log_ratio - baseline)
    return torch.sigmoid(torch.where(desirable, -gain, gain))


def mismatched_partners(rows: Sequence[Hashable]) -> list[int] | None:
    """For each place in a step, the place whose completion its prompt takes, or None if all are one row.

    That is the place before, wrapping round, or the nearest before it that holds no copy of this row.
    """
    if len(set(rows)) < 2:
        return None
    count = len(rows)
    return [
        next((place - back) % count for back in range(1, count) if rows[place - back] != row)
        for place, row in enumerate(rows)
    ]
