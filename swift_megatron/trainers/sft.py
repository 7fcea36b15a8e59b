"""Supervised fine-tuning and continued pre-training."""

from torch import Tensor

from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward
from swift_megatron.trainers.base import BaseMegatronTrainer


class MegatronSFTTrainer(BaseMegatronTrainer):
    """The mean negative log-likelihood of the step's trained tokens."""

    def loss_func(self, policy: Forward) -> LossOutput:
        pack, tokens = policy.batch, self.totals.scored_tokens
        cls = type(self)
        if cls.token_loss is not MegatronSFTTrainer.token_loss or cls.loss_func is not MegatronSFTTrainer.loss_func:
            losses = self.token_loss(policy.logprobs())
            self._check_shape("token_loss", losses, pack.weights.shape)
            return self.step_loss(pack, (losses * pack.weights).sum() / tokens)
        # The plain loss is linear, so its gradient is known now, which spares computing the logits again in backward.
        # It is this factor, times those of `step_loss` and fp16.
        per_token = -1 / tokens
        likelihood = policy.weighted_logprob(grad=per_token * self.totals.tokens * self.policy.loss_scale)
        return self.step_loss(pack, per_token * likelihood)

    def token_loss(self, logprobs: Tensor) -> Tensor:
        """[tokens] losses, which the step weights by `--loss_scale` and averages."""
        return -logprobs
