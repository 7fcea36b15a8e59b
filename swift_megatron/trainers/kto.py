"""KTO: preference training from single completions marked desirable or undesirable."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from swift_megatron.algorithms.kto import kto_loss, mismatched_partners
from swift_megatron.data.report import imbalance_warning
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.base import Batches, StageOutput
from swift_megatron.trainers.rlhf import MegatronRLHFTrainer
from swift_megatron.types import Completion, Sample, locate_images
from swift_megatron.utils.metrics import mean

_OWN, _MISMATCHED = slice(0, 1), slice(1, 2)


def _keeping(sample: Sample, completions: slice) -> Sample:
    return dataclasses.replace(sample, completions=sample.completions[completions])


@dataclass(frozen=True)
class KTOMicroBatch:
    """`mismatched` holds each prompt with another row's completion, when inline passes are to score those."""

    pack: MicroBatch
    desirable: Tensor
    mismatched: MicroBatch | None


class MegatronKTOTrainer(MegatronRLHFTrainer):
    """A step in which no row has another to borrow a completion from estimates no KL, and its baseline is 0."""

    # Its forward-only passes read other completions than training does, so their packs differ anyway.
    _forward_only_join = 4

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        report = setup.data.report
        weights = self.config.desirable_weight, self.config.undesirable_weight
        if warning := imbalance_warning(report.desirable, report.undesirable, *weights):
            self.warnings.append(warning)

    def reference_batch(self, step_batch: StepBatch) -> StepBatch:
        """Give each sample a second completion, another row's, from which the KL is estimated."""
        samples = step_batch.samples
        # By content, because the copies that `name#N` makes of a row have indices of their own.
        rows = [(sample.prompt.tobytes(), sample.completions[0].tokens.tobytes()) for sample in samples]
        partners = mismatched_partners(rows) if self.config.calculate_KL else None
        if partners is None:
            return step_batch
        lenders = (samples[partner] for partner in partners)

        def paired(sample: Sample) -> Sample:
            lender, room = next(lenders), self.setup.data.max_length - len(sample.prompt)
            (completion,), images = lender.completions, list(sample.images)
            # A completion of several turns may show images, which are borrowed whole or not at all.
            for image, places in locate_images(completion.tokens, lender.images):
                if places[-1] >= room:
                    room = min(room, int(places[0]))
                elif image not in images:
                    images.append(image)
            borrowed = Completion(completion.tokens[:room], completion.weights[:room])
            return dataclasses.replace(sample, completions=(*sample.completions, borrowed), images=tuple(images))

        return step_batch.map_samples(paired)

    def prepare_step(self, step_batch: StepBatch) -> StepBatch:
        step_batch = self.reference_batch(step_batch)
        self.estimates_kl = len(step_batch[0][0].completions) == 2
        self.baseline = 0.0
        if self.inline_reference:
            return step_batch
        step_batch = self.with_reference(step_batch)
        if self.estimates_kl:
            mismatched = self.with_policy(step_batch.map_samples(lambda sample: _keeping(sample, _MISMATCHED)))
            log_ratios = [
                np.sum((each.token_values["policy"] - each.token_values["reference"]) * each.weights, dtype=np.float64)
                for each in mismatched.completions
            ]
            self.baseline = max(0.0, float(np.mean(log_ratios)))
            self.record({"kl": mean(torch.tensor(self.baseline, dtype=torch.float64))})
        return step_batch.map_samples(lambda sample: _keeping(sample, _OWN))

    def get_batch(self, data_iterator: Batches, vp_stage: int | None = None) -> KTOMicroBatch:
        samples = next(data_iterator)
        pack = self.pack([_keeping(sample, _OWN) for sample in samples])
        mismatched = None
        if self.inline_reference and self.estimates_kl:
            mismatched = self.pipeline.pack([_keeping(sample, _MISMATCHED) for sample in samples])
        return KTOMicroBatch(pack, pack.tensor([sample.label for sample in samples], torch.bool), mismatched)

    def forward_step(self, data_iterator: Batches, model: nn.Module) -> StageOutput:
        batch = self.get_batch(data_iterator, vp_stage_of(model))
        packs = {
            "reference_kl": batch.mismatched,
            "reference": batch.pack if self.inline_reference else None,
            "policy_kl": batch.mismatched,
            "policy": batch.pack,
        }
        output, forwards = self.forward_passes(model, {name: pack for name, pack in packs.items() if pack})
        return output, lambda _: self.loss_func(batch, forwards)

    def pipeline_tokens(self, samples: list[Sample]) -> int:
        passes = [_OWN, _MISMATCHED] if self.inline_reference and self.estimates_kl else [_OWN]
        lengths = (
            self.pipeline.pack_length([_keeping(sample, completions) for sample in samples]) for completions in passes
        )
        return (1 + self.inline_reference) * sum(lengths)

    def loss_func(self, batch: KTOMicroBatch, forwards: dict[str, Forward]) -> LossOutput:
        config, pack, desirable = self.config, batch.pack, batch.desirable
        metrics = {}
        baseline: Tensor | float = self.baseline
        if batch.mismatched:
            baseline = self._inline_baseline(forwards["policy_kl"], forwards["reference_kl"])
            metrics["kl"] = mean(baseline.expand(len(desirable)))
        policy = pack.sequences.sum(forwards["policy"].logprobs() * pack.weights)
        reference = forwards["reference"].logprobs() if self.inline_reference else pack.token_values("reference")
        log_ratio = policy - pack.sequences.sum(reference * pack.weights)
        losses = self.completion_loss(log_ratio, desirable, baseline)
        self._check_shape("completion_loss", losses, log_ratio.shape)
        losses = torch.where(desirable, config.desirable_weight * losses, config.undesirable_weight * losses)
        for side, mask in (("chosen", desirable), ("rejected", ~desirable)):
            metrics[f"logps/{side}"] = mean(policy, mask)
            metrics[f"rewards/{side}"] = mean(config.beta * log_ratio.detach(), mask)
        return self.step_loss(pack, losses.sum() / self.totals.samples, metrics)

    def completion_loss(self, log_ratio: Tensor, desirable: Tensor, kl: Tensor | float) -> Tensor:
        """[completions] losses, which the step weights by label and averages. `kl` has no gradient."""
        return kto_loss(log_ratio, desirable, kl if self.config.loss_type == ["kto"] else 0.0, beta=self.config.beta)

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        if "rewards/chosen" in values and "rewards/rejected" in values:
            return values | {"rewards/margins": values["rewards/chosen"] - values["rewards/rejected"]}
        return values

    @torch.no_grad()
    def _inline_baseline(self, policy: Forward, reference: Forward) -> Tensor:
        """The KL over the micro-batches that the DP ranks run together."""
        pack = policy.batch
        log_ratios = pack.sequences.sum((policy.logprobs() - reference.logprobs()) * pack.weights)
        totals = torch.stack([log_ratios.sum(), torch.ones_like(log_ratios).sum()])
        if self.topology.dp.size() > 1:
            dist.all_reduce(totals, group=self.topology.dp)
        return (totals[0] / totals[1].clamp(min=1)).clamp(min=0)
