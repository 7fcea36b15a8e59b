"""Direct preference optimisation, and the base of every objective over pairs."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from swift_megatron.algorithms.preference import Pairs, aot_loss, aot_partners, dpo_loss, length_discount
from swift_megatron.algorithms.sequences import Sequences
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.trainers.base import Batches, StageOutput
from swift_megatron.trainers.dataset_metrics import LossTerm
from swift_megatron.trainers.reward_model import reward_metrics
from swift_megatron.trainers.rlhf import MegatronRLHFTrainer
from swift_megatron.types import Sample
from swift_megatron.utils.metrics import Metric, mean

_SORTED_LOSSES = {"aot", "aot_unpaired"}
_PARTNERS = ("margin_partner", "chosen_partner", "rejected_partner")


@dataclass(frozen=True)
class PairMicroBatch:
    """Sequences alternate chosen, rejected.

    Attributes:
        weights: [n] each token's weight in its sequence's log-prob.
        reference: [n] reference log-probs; zeros without a reference, or until an inline pass gives them.
    """

    pack: MicroBatch
    weights: Tensor
    reference: Tensor


class MegatronDPOTrainer(MegatronRLHFTrainer):
    """Another preference objective overrides `pair_loss`, and `rewards` or `nll_weight` if they differ."""

    def prepare_step(self, step_batch: StepBatch) -> StepBatch:
        self.chosen_tokens = sum(int(np.count_nonzero(each.completions[0].weights)) for each in step_batch.samples)
        if self.reference_source and not self.inline_reference:
            step_batch = self.with_reference(step_batch)
        if _SORTED_LOSSES & set(self.config.loss_type):
            # These sort the whole step, so the policy must score it once before training on it.
            partners = aot_partners(self._step_pairs(self.with_policy(step_batch))).repeat_interleave(2, dim=0).tolist()
            step_batch = step_batch.with_values(dict(zip(_PARTNERS, row, strict=True)) for row in partners)
        return step_batch

    def get_batch(self, data_iterator: Batches, vp_stage: int | None = None) -> PairMicroBatch:
        pack = self.pack(next(data_iterator))
        weights = self._discounted(pack.weights, pack.sequences)
        attached = self.reference_source and not self.inline_reference
        return PairMicroBatch(pack, weights, pack.token_values("reference") if attached else torch.zeros_like(weights))

    def forward_step(self, data_iterator: Batches, model: nn.Module) -> StageOutput:
        batch = self.get_batch(data_iterator, vp_stage_of(model))
        names = ("reference", "policy") if self.inline_reference else ("policy",)
        output, forwards = self.forward_passes(model, dict.fromkeys(names, batch.pack))
        return output, lambda _: self.loss_func(batch, forwards)

    def pipeline_tokens(self, samples: list[Sample]) -> int:
        return (1 + self.inline_reference) * super().pipeline_tokens(samples)

    def loss_func(self, batch: PairMicroBatch, forwards: dict[str, Forward]) -> LossOutput:
        pack, logprobs = batch.pack, forwards["policy"].logprobs()
        reference = forwards["reference"].logprobs() if self.inline_reference else batch.reference
        pairs = Pairs.of(logprobs, reference, batch.weights, pack.sequences)
        loss = self.pair_loss(pairs, pack).sum() / self.totals.samples
        with torch.no_grad():
            metrics = {"logps/chosen": mean(pairs.chosen), "logps/rejected": mean(pairs.rejected)}
            metrics |= reward_metrics(*self.rewards(pairs))
        if self.nll_weight():
            nll = -pack.sequences.sum(logprobs * pack.weights)[0::2].sum()
            loss = loss + self.nll_weight() * nll / self.chosen_tokens
            metrics["nll_loss"] = Metric("mean", nll.detach(), pairs.chosen_length.sum())
        return self.step_loss(pack, loss, metrics)

    def loss_terms(self, shares: dict[str, float]) -> list[LossTerm] | None:
        if _SORTED_LOSSES & set(self.config.loss_type):
            return None
        nll = self.nll_weight() * shares["nll_loss"] / self.chosen_tokens
        return [LossTerm("loss", shares["loss"] - nll, self.totals.samples), LossTerm("loss", nll, self.chosen_tokens)]

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        return values

    def pair_loss(self, pairs: Pairs, pack: MicroBatch) -> Tensor:
        """[pairs] losses, which the step averages."""
        config = self.config
        losses = 0 * pairs.chosen
        for name, weight in zip(config.loss_type, config.loss_weights, strict=True):
            if name in _SORTED_LOSSES:
                partners = torch.stack([pack.values(partner)[0::2] for partner in _PARTNERS], dim=1)
                losses = losses + weight * aot_loss(
                    name, pairs, partners, beta=config.beta, smoothing=config.label_smoothing
                )
            elif name != "sft":
                losses = losses + weight * dpo_loss(
                    name,
                    pairs,
                    beta=config.beta,
                    smoothing=config.label_smoothing,
                    divergence=config.f_divergence_type,
                    divergence_alpha=config.f_alpha_divergence_coef,
                    discopop_tau=config.discopop_tau,
                )
        return losses

    def rewards(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """The implicit rewards of the chosen and rejected completions, for the log."""
        return self.config.beta * pairs.chosen_log_ratio, self.config.beta * pairs.rejected_log_ratio

    def nll_weight(self) -> float:
        """The weight of the chosen tokens' mean negative log-likelihood in the loss."""
        weights = zip(self.config.loss_type, self.config.loss_weights, strict=True)
        return (self.config.rpo_alpha or 0.0) + sum(weight for name, weight in weights if name == "sft")

    def _discounted(self, weights: Tensor, sequences: Sequences) -> Tensor:
        alpha = self.config.ld_alpha
        return weights if alpha is None else weights * length_discount(sequences, alpha)

    def _step_pairs(self, step_batch: StepBatch) -> Pairs:
        """A whole step's pairs, on the host, from the log-probs that forward-only passes have attached."""
        completions = step_batch.completions
        sequences = Sequences.of([int(np.count_nonzero(each.weights)) for each in completions])
        weights = torch.from_numpy(np.concatenate([each.weights for each in completions]))
        scored = weights != 0

        def logprobs(name: str) -> Tensor:
            return torch.from_numpy(np.concatenate([each.token_values[name] for each in completions]))[scored]

        policy = logprobs("policy")
        reference = logprobs("reference") if self.reference_source else torch.zeros_like(policy)
        return Pairs.of(policy, reference, self._discounted(weights[scored], sequences), sequences)
