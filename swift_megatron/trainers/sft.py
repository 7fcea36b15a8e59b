"""Supervised fine-tuning and continued pre-training."""

import numpy as np
from torch import Tensor

from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.trainers.dataset_metrics import LossTerm
from swift_megatron.utils.metrics import Metric, mean


def channel_metrics(pack: MicroBatch, losses: Tensor) -> dict[str, Metric]:
    """The mean of [tokens] losses for each channel in the pack. As in ms-swift, rows without one are `loss_None`."""
    keys = [f"loss_{sample.channel}" for sample in pack.samples for _ in sample.completions]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    counts = np.array([np.count_nonzero(each.weights) for each in pack.completions], np.int64)
    of_token = pack.tensor(np.repeat([numbers[key] for key in keys], counts))
    return {key: mean(losses, of_token == number) for key, number in numbers.items()}


class MegatronSFTTrainer(BaseMegatronTrainer):
    """The mean negative log-likelihood of the step's trained tokens."""

    def loss_func(self, policy: Forward) -> LossOutput:
        pack, tokens = policy.batch, self.totals.scored_tokens
        if self._needs_token_losses():
            losses = self._weighted_losses(policy)
            metrics = channel_metrics(pack, losses) if self.config.enable_channel_loss else {}
            return self.step_loss(pack, losses.sum() / tokens, metrics)
        # The plain loss is linear, so its gradient is known now, which spares computing the logits again in backward.
        # It is this factor, times those of `step_loss` and fp16.
        per_token = -1 / tokens
        likelihood = policy.weighted_logprob(grad=per_token * self.totals.tokens * self.policy.loss_scale)
        return self.step_loss(pack, per_token * likelihood)

    def loss_terms(self, shares: dict[str, float]) -> list[LossTerm] | None:
        return [LossTerm("loss", shares["loss"], self.totals.scored_tokens)]

    def token_loss(self, logprobs: Tensor) -> Tensor:
        """[tokens] losses, which the step weights by `--loss_scale` and averages."""
        return -logprobs

    def _needs_token_losses(self) -> bool:
        cls, own = type(self), MegatronSFTTrainer
        overridden = cls.token_loss is not own.token_loss or cls.loss_func is not own.loss_func
        return overridden or self.config.enable_dft_loss or self.config.enable_channel_loss

    def _weighted_losses(self, policy: Forward) -> Tensor:
        logprobs, weights = policy.logprobs(), policy.batch.weights
        losses = self.token_loss(logprobs)
        self._check_shape("token_loss", losses, weights.shape)
        if self.config.enable_dft_loss:
            # Dynamic fine-tuning (Wu et al., 2025): the token's probability is a weight, and so has no gradient.
            losses = losses * logprobs.detach().exp()
        return losses * weights
