"""Measures and corrects the gap between the sampler's log-probs and the trainer's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from swift_megatron.algorithms.policy_gradient import LOG_RATIO_LIMIT
from swift_megatron.algorithms.sequences import Sequences
from swift_megatron.utils.metrics import Metric, maximum, mean, minimum

PREFIX = "rollout_correction/"
_BOUNDED, _BOUNDED_SQUARED = PREFIX + "ess/weight", PREFIX + "ess/weight_squared"


@dataclass(frozen=True)
class Mismatch:
    """[n] float64 log-probs without gradient. A token lacking either is not `valid`: it has ratio 1 and no metric."""

    trainer: Tensor
    sampler: Tensor
    valid: Tensor
    sequences: Sequences

    @classmethod
    def of(cls, trainer: Tensor, sampler: Tensor, sequences: Sequences) -> "Mismatch":
        valid = trainer.isfinite() & sampler.isfinite()
        own, sampled = (torch.where(valid, logprobs.detach().double(), 0.0) for logprobs in (trainer, sampler))
        return cls(own, sampled, valid, sequences)

    @property
    def log_ratio(self) -> Tensor:
        return (self.trainer - self.sampler).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)

    def correction(self, mode: str, threshold: float) -> tuple[Tensor, dict[str, Metric]]:
        """[n] importance weights for the token losses, and their metrics."""
        ratio = self.log_ratio.exp()
        level, action = mode.split("_")
        if level == "token":
            judged, clipped = ratio, mean(ratio > threshold, self.valid)
        else:
            geometric_mean = self._sequence_mean(self.log_ratio).exp()
            judged, clipped = self.sequences.spread(geometric_mean), mean(geometric_mean > threshold, self._counted)
        weights = judged.clamp(max=threshold) if action == "truncate" else ratio * (judged <= threshold)
        bounded = weights.clamp(1 / threshold, threshold)
        return weights, {
            PREFIX + "is_weight_mean": mean(weights, self.valid),
            PREFIX + "clipped_frac": clipped,
            _BOUNDED: mean(bounded, self.valid),
            _BOUNDED_SQUARED: mean(bounded.square(), self.valid),
        }

    def decoupled(self, stale: Tensor, corrected: Tensor | float | None) -> Tensor:
        """[n] the ratio on stale tokens and 1 on others, or a mode's weights. A stale token without a ratio gets 0."""
        weights = torch.where(stale, self.log_ratio.exp(), 1.0) if corrected is None else corrected
        return torch.where(stale & ~self.valid, 0.0, weights)

    def essentials(self) -> dict[str, Metric]:
        """The gap, and an estimate of the entropy. They cost so little that every run logs them."""
        log_ratio = self.log_ratio
        return {
            PREFIX + "k3_kl": mean((log_ratio.expm1() - log_ratio).clamp(max=10), self.valid),
            PREFIX + "rollout_log_ppl": mean(-self._sequence_mean(self.sampler), self._counted),
        }

    def diagnostics(self) -> dict[str, Metric]:
        log_ratio, counted = self.log_ratio, self._counted
        trainer, sampler = self._sequence_mean(self.trainer), self._sequence_mean(self.sampler)
        gap = sampler - trainer
        metrics = {
            "training_ppl": mean((-trainer).exp(), counted),
            "training_log_ppl": mean(-trainer, counted),
            "rollout_ppl": mean((-sampler).exp(), counted),
            "kl": mean(self.sampler - self.trainer, self.valid),
            "log_ppl_diff": mean(gap, counted),
            "log_ppl_abs_diff": mean(gap.abs(), counted),
            "log_ppl_diff_max": maximum(gap, counted),
            "log_ppl_diff_min": minimum(gap, counted),
            "ppl_ratio": mean(gap.exp(), counted),
            "chi2_token": mean((2 * log_ratio).expm1(), self.valid),
            "chi2_seq": mean((-2 * gap.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)).expm1(), counted),
        }
        return self.essentials() | {PREFIX + key: metric for key, metric in metrics.items()}

    @property
    def _counted(self) -> Tensor:
        return self.sequences.sum(self.valid) > 0

    def _sequence_mean(self, values: Tensor) -> Tensor:
        return self.sequences.sum(values) / self.sequences.sum(self.valid).clamp(min=1)


def with_effective_sample_size(values: dict[str, float]) -> dict[str, float]:
    """`ess` is a ratio of two means, so it can be formed only after they are reduced."""
    rest = {key: value for key, value in values.items() if key not in (_BOUNDED, _BOUNDED_SQUARED)}
    if _BOUNDED in values:
        rest[PREFIX + "ess"] = (values[_BOUNDED] + 1e-8) ** 2 / values[_BOUNDED_SQUARED]
    return rest
