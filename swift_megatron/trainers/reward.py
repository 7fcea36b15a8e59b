"""Reward models: a scalar head, trained to score the chosen answer above the rejected one."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from swift_megatron.engine.micro_batch import MicroBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.engine.units import Unit, map_continuations
from swift_megatron.metrics import Metric, mean
from swift_megatron.trainers.base import BaseMegatronTrainer, Batches, StageOutput
from swift_megatron.types import Continuation

# A policy that still equals its reference differs from it by rounding, whose sign changes with the layout.
_TIE = 1e-5


def scored_at_end(continuation: Continuation) -> Continuation:
    """A head reads the position before each scored token, so score one stand-in token behind the last real one."""
    tokens = np.append(continuation.tokens, np.int32(0))
    return dataclasses.replace(
        continuation, tokens=tokens, weights=np.eye(1, len(tokens), len(tokens) - 1, np.float32)[0]
    )


def reward_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Metric]:
    return {
        "rewards/chosen": mean(chosen),
        "rewards/rejected": mean(rejected),
        "rewards/accuracies": mean(chosen - rejected > _TIE),
        "rewards/margins": mean(chosen - rejected),
    }


@dataclass(frozen=True)
class RewardBatch:
    pack: MicroBatch
    margins: Tensor


class MegatronRewardTrainer(BaseMegatronTrainer):
    """The Bradley-Terry loss."""

    def next_units(self) -> list[Unit]:
        return map_continuations(super().next_units(), scored_at_end)

    def evaluation_units(self) -> list[Unit]:
        return map_continuations(super().evaluation_units(), scored_at_end)

    def get_batch(self, data_iterator: Batches, vp_stage: int | None = None) -> RewardBatch:
        pack = self.pack(next(data_iterator))
        return RewardBatch(pack, pack.tensor([sample.margin for sample in pack.samples]))

    def forward_step(self, data_iterator: Batches, model: nn.Module) -> StageOutput:
        batch = self.get_batch(data_iterator, vp_stage_of(model))
        forward = Forward.run(model, batch.pack)
        return forward.hidden, lambda _: self.loss_func(batch, forward.values())

    def loss_func(self, batch: RewardBatch, scores: Tensor) -> LossOutput:
        chosen, rejected = scores.double().view(-1, 2).unbind(1)
        losses = -logsigmoid(chosen - rejected - batch.margins)
        metrics = reward_metrics(chosen, rejected)
        if self.config.center_rewards_coefficient:
            centring = self.config.center_rewards_coefficient * (chosen + rejected).square()
            losses, metrics["center_rewards_loss"] = losses + centring, mean(centring)
        return self.step_loss(batch.pack, losses.sum() / self.totals.samples, metrics)

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        return values
