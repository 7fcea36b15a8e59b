"""Reward models: a scalar head, trained to score the chosen completion above the rejected one."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, scored_at_end, vp_stage_of
from swift_megatron.trainers.base import BaseMegatronTrainer, Batches, StageOutput
from swift_megatron.trainers.dataset_metrics import LossTerm
from swift_megatron.utils.metrics import Metric, mean

# A policy that still equals its reference differs from it by rounding, whose sign changes with the layout.
_TIE = 1e-5


def reward_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Metric]:
    return {
        "rewards/chosen": mean(chosen),
        "rewards/rejected": mean(rejected),
        "rewards/accuracies": mean(chosen - rejected > _TIE),
        "rewards/margins": mean(chosen - rejected),
    }


@dataclass(frozen=True)
class RewardMicroBatch:
    pack: MicroBatch
    margins: Tensor


class MegatronRewardTrainer(BaseMegatronTrainer):
    """The Bradley-Terry loss."""

    def next_step_batch(self) -> StepBatch:
        return super().next_step_batch().map_completions(scored_at_end)

    def evaluation_batch(self) -> StepBatch:
        return super().evaluation_batch().map_completions(scored_at_end)

    def get_batch(self, data_iterator: Batches, vp_stage: int | None = None) -> RewardMicroBatch:
        pack = self.pack(next(data_iterator))
        return RewardMicroBatch(pack, pack.tensor([sample.margin for sample in pack.samples]))

    def forward_step(self, data_iterator: Batches, model: nn.Module) -> StageOutput:
        batch = self.get_batch(data_iterator, vp_stage_of(model))
        forward = Forward.run(model, batch.pack)
        return forward.hidden, lambda _: self.loss_func(batch, forward.values())

    def loss_func(self, batch: RewardMicroBatch, scores: Tensor) -> LossOutput:
        chosen, rejected = scores.double().view(-1, 2).unbind(1)
        losses = self.score_loss(chosen, rejected, batch.margins)
        self._check_shape("score_loss", losses, chosen.shape)
        metrics = reward_metrics(chosen, rejected)
        if self.config.center_rewards_coefficient:
            centring = self.config.center_rewards_coefficient * (chosen + rejected).square()
            losses, metrics["center_rewards_loss"] = losses + centring, mean(centring)
        return self.step_loss(batch.pack, losses.sum() / self.totals.samples, metrics)

    def loss_terms(self, shares: dict[str, float]) -> list[LossTerm] | None:
        return [LossTerm("loss", shares["loss"], self.totals.samples)]

    def score_loss(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
        """[pairs] losses, which the step averages. `margins` is the dataset's column, or 0."""
        return -logsigmoid(chosen - rejected - margins)
