"""KTO (Ethayarajh et al., 2024): learning from answers that are only marked desirable or not."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


def kto_loss(log_ratio: Tensor, desirable: Tensor, baseline: Tensor | float, *, beta: float) -> Tensor:
    """[rows] unweighted losses between 0 and 1. With a baseline of 0 this is `apo_zero_unpaired`.

    Args:
        log_ratio: [rows] policy minus reference log-prob, summed over the answer.
        desirable: [rows] bool.
        baseline: The KL estimate, without gradient.
    """
    gain = beta * (log_ratio - baseline)
    return torch.sigmoid(torch.where(desirable, -gain, gain))


def mismatched_partners(rows: Sequence[Hashable]) -> list[int] | None:
    """For each place in a step, the place whose answer its prompt takes, or None if all are one row.

    That is the place before, wrapping round, or the nearest before it that holds no copy of this row.
    """
    if len(set(rows)) < 2:
        return None
    count = len(rows)
    return [
        next((place - back) % count for back in range(1, count) if rows[place - back] != row)
        for place, row in enumerate(rows)
    ]


def imbalance_warning(
    desirable: int, undesirable: int, desirable_weight: float, undesirable_weight: float
) -> str | None:
    """The paper advises a weighted ratio of desirable to undesirable rows between 1 and 4/3."""
    if desirable == undesirable or not desirable or not undesirable:
        return None
    even = undesirable_weight * undesirable / desirable
    if even <= desirable_weight <= 1.33 * even:
        return None
    return (
        f"The data has {desirable} desirable and {undesirable} undesirable rows. With --undesirable_weight "
        f"{undesirable_weight:g}, KTO works best with a --desirable_weight from {even:.2f} to {1.33 * even:.2f}."
    )
