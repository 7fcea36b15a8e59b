"""PPO (Schulman et al., 2017) with a critic that has its own optimizer."""

import dataclasses
from collections.abc import Mapping
from itertools import compress

import numpy as np
import torch
from torch import Tensor, nn

from swift_megatron.algorithms import policy_gradient
from swift_megatron.algorithms.advantages import Array, generalised_advantages, moments, whitening
from swift_megatron.algorithms.policy_losses import PolicyLossInputs, clipped_loss
from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.learner import Learner, Update
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.models.source import ModelSource
from swift_megatron.rollout.episodes import Group
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.base import Batches, StageOutput
from swift_megatron.trainers.online import MegatronOnlineTrainer, RolloutMicroBatch
from swift_megatron.types import Completion
from swift_megatron.utils.metrics import MetricWindow, mean

_MOMENTS = ("critic/returns_mean", "critic/returns_square", "critic/error_mean", "critic/error_square")


class MegatronPPOTrainer(MegatronOnlineTrainer):
    """A subclass may override `token_advantages`, `policy_loss` and `custom_log`."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.critic_source = setup.critic()

    def token_advantages(self, rewards: Array, values: Array) -> Array:
        """[n] advantages of one episode's policy tokens, by default from GAE. The critic learns these plus `values`.

        Args:
            rewards: [n] each token's KL penalty, with the episode's reward added to the last.
            values: [n] the critic's value before each token.
        """
        return generalised_advantages(rewards, values, gamma=self.config.gamma, lam=self.config.lam)

    def policy_loss(self, inputs: PolicyLossInputs) -> Tensor:
        """[n] a loss for each token: by default the clipped surrogate. The step takes the token mean."""
        return clipped_loss(inputs)

    @property
    def critic(self) -> Learner:
        return self.learners["critic"]

    def token_readers(self) -> list[ModelSource | None]:
        return [*super().token_readers(), self.critic_source]

    def load_models(self) -> None:
        super().load_models()
        model = self.load_model(self.critic_source, trainable=True, share_frozen_with=self.policy.model)
        for shard in model.shards:
            if shard.name == "score.weight" and shard.name not in self.critic_source.files.shapes:
                # A random head's values would drown the rewards in the first advantages.
                shard.local.zero_()
        self.learners["critic"] = Learner(model, self.config, self.config.critic_lr, self.total_steps)

    @property
    def kl_in_reward(self) -> bool:
        return self.config.kl_coef > 0

    def with_logprobs(self, rollout: ReplicaBatch) -> ReplicaBatch:
        rollout = super().with_logprobs(rollout)
        with self.stopwatch.phase("scoring"):
            self.critic.sync_params()
            return self.pipeline.compute_token_values(self.critic.chunks, rollout, "value", Forward.values)

    def with_advantages(self, rollout: ReplicaBatch, groups: list[Group]) -> ReplicaBatch:
        completions = rollout.completions if self.topology.is_last_stage else []
        advantages = list(map(self._episode_advantages, completions))
        shift, scale = 0.0, 1.0
        if self.config.whiten_advantages:
            kept = (each["kept"] for each in rollout.all_values)
            shift, scale = whitening(list(compress(rollout.gather(map(moments, advantages)), kept)))
        pairs = list(zip(completions, advantages, strict=True))
        rollout = rollout.with_token_values("return", (each.spread(own + each.scored("value")) for each, own in pairs))
        return rollout.with_token_values("advantage", (each.spread((own - shift) / scale) for each, own in pairs))

    def _episode_advantages(self, completion: Completion) -> Array:
        """Observations are no time steps: the token after one follows directly on the token before it."""
        if not completion.weights.any():
            return np.zeros(0)
        scores = {name: completion.scored(name).astype(np.float64) for name in completion.token_values}
        rewards = np.zeros_like(scores["value"])
        if self.kl_in_reward:
            rewards -= self.config.kl_coef * (scores["policy"] - scores["reference"])
        rewards[-1] += np.nan_to_num(completion.values["reward"])
        advantages = self.token_advantages(rewards, scores["value"])
        self._check_shape("token_advantages", advantages, rewards.shape)
        return np.asarray(advantages, np.float64)

    def _is_kept(self, values: Mapping[str, float]) -> bool:
        # An episode that nothing could score is not one that scored 0.
        return super()._is_kept(values) and not np.isnan(values["reward"])

    def optimize(self, step_batch: StepBatch) -> Update:
        self.forward_backward(self.critic, step_batch, self.critic_forward_step, "value_loss")
        with self.stopwatch.phase("optimizer"):
            critic = self.critic.update(self.step)
        if critic.grad_norm is not None:
            self.record({"critic/grad_norm": mean(torch.tensor(critic.grad_norm, dtype=torch.float64))})
        if self.step >= self.config.critic_warmup_steps:
            policy = super().optimize(step_batch)
            return policy if critic.grad_norm is not None else Update(None, policy.learning_rate)
        with torch.no_grad():
            super().measure(step_batch)
        return critic

    def measure(self, step_batch: StepBatch) -> None:
        self.forward_backward(self.critic, step_batch, self.critic_forward_step, "value_loss")
        super().measure(step_batch)

    def get_batch(self, data_iterator: Batches, vp_stage: int | None = None) -> RolloutMicroBatch:
        return RolloutMicroBatch(self.pack(next(data_iterator)), reused=self.steps_per_rollout > 1)

    def forward_step(self, data_iterator: Batches, model: nn.Module) -> StageOutput:
        batch = self.get_batch(data_iterator, vp_stage_of(model))
        policy = Forward.run(model, batch.pack)
        return policy.hidden, lambda _: self.loss_func(batch, policy)

    def loss_func(self, batch: RolloutMicroBatch, policy: Forward) -> LossOutput:
        config, pack = self.config, batch.pack
        logprobs, entropy, metrics = self.policy_logprobs(batch, policy)
        old = batch.old_logprobs(logprobs)
        losses, clipping = self.policy_term(batch, logprobs, old)
        importance, correction = self.importance_weights(batch, old)
        losses = losses * importance
        if config.entropy_coef and entropy is not None:
            losses = losses - config.entropy_coef * entropy
        metrics |= correction | clipping
        metrics["policy/approx_kl"] = mean(policy_gradient.kl_estimate(old, logprobs.detach()), batch.kept)
        if self.reference_source:
            kl = policy_gradient.kl_estimate(logprobs.detach(), pack.token_values("reference"))
            metrics["kl"] = mean(kl, batch.kept)
        return self.step_loss(pack, torch.where(batch.kept, losses, 0).sum() / self.kept_tokens, metrics)

    def critic_forward_step(self, data_iterator: Batches, model: nn.Module) -> StageOutput:
        batch = self.get_batch(data_iterator, vp_stage_of(model))
        # The critic's routers are balanced too, but the log shows the policy's losses.
        routing = batch.pack.routing and dataclasses.replace(batch.pack.routing, metrics=MetricWindow())
        critic = Forward.run(model, dataclasses.replace(batch.pack, routing=routing))
        return critic.hidden, lambda _: self.critic_loss_func(batch, critic.values())

    def critic_loss_func(self, batch: RolloutMicroBatch, values: Tensor) -> LossOutput:
        old, returns = (batch.pack.token_values(name).double() for name in ("value", "return"))
        losses, clipped = policy_gradient.clipped_value_loss(values, old, returns, clip=self.config.cliprange_value)
        errors = returns - values.detach()
        terms = (returns, returns.square(), errors, errors.square())
        metrics = {name: mean(moment, batch.kept) for name, moment in zip(_MOMENTS, terms, strict=True)}
        metrics |= {"critic/clip_fraction": mean(clipped, batch.kept), "critic/values_mean": mean(values, batch.kept)}
        loss = self.config.vf_coef * torch.where(batch.kept, losses, 0).sum() / self.kept_tokens
        return self.step_loss(batch.pack, loss, metrics)

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        values = super().custom_log(values)
        if _MOMENTS[0] in values:
            returns_square, error, error_square = (values.pop(name) for name in _MOMENTS[1:])
            variance = returns_square - values[_MOMENTS[0]] ** 2
            if variance > 1e-12:
                values["critic/explained_variance"] = 1 - (error_square - error**2) / variance
        return values
