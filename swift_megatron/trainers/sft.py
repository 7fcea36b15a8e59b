"""Supervised fine-tuning and continued pre-training."""

from torch import nn

from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.trainers.base import BaseMegatronTrainer, Batches, StageOutput


class MegatronSFTTrainer(BaseMegatronTrainer):
    """The mean negative log-likelihood of the step's trained tokens."""

    def get_batch(self, data_iterator: Batches, vp_stage: int | None = None) -> MicroBatch:
        return self.pack(next(data_iterator))

    def forward_step(self, data_iterator: Batches, model: nn.Module) -> StageOutput:
        policy = Forward.run(model, self.get_batch(data_iterator, vp_stage_of(model)))
        return policy.hidden, lambda _: self.loss_func(policy)

    def loss_func(self, policy: Forward) -> LossOutput:
        per_token = -1 / self.totals.scored_tokens
        # The loss is linear, so its gradient is known now: this factor, times those of `step_loss` and fp16.
        likelihood = policy.weighted_logprob(grad=per_token * self.totals.tokens * self.policy.loss_scale)
        return self.step_loss(policy.batch, per_token * likelihood, {})

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        return values
