"""Losses over pairs of a chosen and a rejected completion. Each returns one value per pair."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from swift_megatron.algorithms.sequences import Sequences


@dataclass(frozen=True)
class Pairs:
    """Summed log-probs and token counts, each of shape [pairs]. Without a reference its log-probs are 0."""

    chosen: Tensor
    rejected: Tensor
    reference_chosen: Tensor
    reference_rejected: Tensor
    chosen_length: Tensor
    rejected_length: Tensor

    @classmethod
    def of(cls, policy: Tensor, reference: Tensor, weights: Tensor, sequences: Sequences) -> "Pairs":
        """From [n] token log-probs and weights of sequences that alternate chosen, rejected."""
        own, fixed, lengths = sequences.sum(policy * weights), sequences.sum(reference * weights), sequences.lengths
        return cls(own[0::2], own[1::2], fixed[0::2], fixed[1::2], lengths[0::2], lengths[1::2])

    @property
    def chosen_log_ratio(self) -> Tensor:
        return self.chosen - self.reference_chosen

    @property
    def rejected_log_ratio(self) -> Tensor:
        return self.rejected - self.reference_rejected


def length_discount(sequences: Sequences, alpha: float) -> Tensor:
    """[n] LD-DPO's token weights: `alpha` past the length of a pair's shorter completion, else 1 (Liu et al., 2024)."""
    shorter = sequences.lengths.view(-1, 2).amin(1).repeat_interleave(2)
    return torch.where(sequences.positions() < sequences.spread(shorter), 1.0, alpha)


def divergence_score(log_ratio: Tensor, divergence: str, alpha: float) -> Tensor:
    """The derivative of an f-divergence at the probability ratio, shifted to be 0 at ratio 1 (Wang et al., 2023)."""
    if divergence == "forward_kl":
        return -torch.expm1(-log_ratio)
    if divergence == "js_divergence":
        return math.log(2) + logsigmoid(log_ratio)
    if divergence == "alpha_divergence" and abs(alpha - 1) > 1e-6:
        return torch.expm1(((alpha - 1) * log_ratio).clamp(max=80)) / (alpha - 1)
    return log_ratio


def smoothed_logistic(logits: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(logits) - smoothing * logsigmoid(-logits)


def dpo_loss(
    loss_type: str,
    pairs: Pairs,
    *,
    beta: float,
    smoothing: float = 0.0,
    divergence: str = "reverse_kl",
    divergence_alpha: float = 0.5,
    discopop_tau: float = 0.05,
) -> Tensor:
    """DPO (Rafailov et al., 2023) and the variants that look at one pair at a time."""
    chosen, rejected = pairs.chosen_log_ratio, pairs.rejected_log_ratio
    x, y = (divergence_score(log_ratio, divergence, divergence_alpha) for log_ratio in (chosen, rejected))
    margin = beta * (x - y)
    match loss_type:
        case "sigmoid":
            return smoothed_logistic(margin, smoothing)
        case "sigmoid_norm":
            return -logsigmoid(beta * (x / pairs.chosen_length - y / pairs.rejected_length))
        case "hinge":
            return torch.relu(1 - margin)
        case "ipo":
            return (x / pairs.chosen_length - y / pairs.rejected_length - 0.5 / beta).square()
        case "robust":
            return (smoothing * logsigmoid(-margin) - (1 - smoothing) * logsigmoid(margin)) / (1 - 2 * smoothing)
        case "exo_pair":
            wins, loses = logsigmoid(margin), logsigmoid(-margin)
            return wins.exp() * (wins - math.log1p(-smoothing)) + loses.exp() * (loses - math.log(smoothing))
        case "nca_pair":
            return -logsigmoid(beta * chosen) - (logsigmoid(-beta * chosen) + logsigmoid(-beta * rejected)) / 2
        case "bco_pair":
            return -logsigmoid(beta * chosen) - logsigmoid(-beta * rejected)
        case "sppo_hard":
            return (chosen - 0.5 / beta).square() + (rejected + 0.5 / beta).square()
        case "apo_zero":
            return torch.sigmoid(-beta * chosen) + torch.sigmoid(beta * rejected)
        case "apo_down":
            return torch.sigmoid(beta * chosen) + torch.sigmoid(beta * (rejected - chosen))
        case "discopop":
            blend = torch.sigmoid(margin / discopop_tau)
            return (blend - 1) * logsigmoid(margin) + blend * torch.exp(-margin)
    raise ValueError(f"unknown DPO loss {loss_type}")


def _same_rank(values: Tensor, others: Tensor) -> Tensor:
    """For each of `values`, the entry of `others` with the same place in sorted order."""
    return others.sort().values[values.argsort(stable=True).argsort()]


def aot_partners(pairs: Pairs) -> Tensor:
    """[pairs, 3] what each pair meets when a whole step is sorted (Melnyk et al., 2024).

    The columns are the reference margin for its policy margin, the rejected log-ratio for its chosen one, and the
    chosen log-ratio for its rejected one. With these fixed, any part of the step can compute its own loss.
    """
    chosen, rejected = pairs.chosen_log_ratio, pairs.rejected_log_ratio
    margin = _same_rank(pairs.chosen - pairs.rejected, pairs.reference_chosen - pairs.reference_rejected)
    return torch.stack([margin, _same_rank(chosen, rejected), _same_rank(rejected, chosen)], dim=1)


def aot_loss(loss_type: str, pairs: Pairs, partners: Tensor, *, beta: float, smoothing: float) -> Tensor:
    if loss_type == "aot":
        return smoothed_logistic(beta * (pairs.chosen - pairs.rejected - partners[:, 0]), smoothing)
    as_chosen = smoothed_logistic(beta * (pairs.chosen_log_ratio - partners[:, 1]), smoothing)
    as_rejected = smoothed_logistic(beta * (partners[:, 2] - pairs.rejected_log_ratio), smoothing)
    # Each sorted term has two owners: both give their gradient, and only one its value.
    return as_chosen + as_rejected - as_rejected.detach()


def log_odds_ratio(pairs: Pairs) -> Tensor:
    """ORPO's log of the chosen completion's odds over the rejected one's, per token (Hong et al., 2024)."""

    def log_odds(mean_logprob: Tensor) -> Tensor:
        # A certain completion has infinite odds.
        return mean_logprob - torch.log(-torch.expm1(mean_logprob.clamp(max=-1e-12)))

    return log_odds(pairs.chosen / pairs.chosen_length) - log_odds(pairs.rejected / pairs.rejected_length)
