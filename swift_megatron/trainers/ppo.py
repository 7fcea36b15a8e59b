"""PPO (Schulman et al., 2017) with a critic that has its own optimizer."""

import dataclasses

import numpy as np
import torch
from torch import Tensor, nn

from swift_megatron.algorithms import policy_gradient
from swift_megatron.algorithms.advantages import generalised_advantages, whitened
from swift_megatron.algorithms.policy_losses import PolicyLossInputs, clipped_loss
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.learner import Learner, Update
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.rollout.collector import Group
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.base import Batches, StageOutput
from swift_megatron.trainers.online import MegatronOnlineTrainer, RolloutBatch
from swift_megatron.utils.metrics import MetricWindow, mean

_MOMENTS = ("critic/returns_mean", "critic/returns_square", "critic/error_mean", "critic/error_square")


class MegatronPPOTrainer(MegatronOnlineTrainer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.critic_source = setup.critic()

    def policy_loss(self, inputs: PolicyLossInputs) -> Tensor:
        """A hook: [n] a loss for each token, by default the clipped surrogate. The step takes the token mean."""
        return clipped_loss(inputs)

    def load_models(self) -> None:
        super().load_models()
        model = self.load_model(self.critic_source, trainable=True, share_frozen_with=self.policy.model)
        for shard in model.shards:
            if shard.name == "score.weight" and shard.name not in self.critic_source.files.shapes:
                # A random head's values would drown the rewards in the first advantages.
                shard.local.zero_()
        self.critic = self.learners["critic"] = Learner(model, self.config, self.config.critic_lr, self.total_steps)

    def with_advantages(self, step_batch: StepBatch, groups: list[Group]) -> StepBatch:
        config = self.config
        step_batch = self.with_logprobs(step_batch, kl_in_reward=config.kl_coef > 0)
        with self.stopwatch.phase("scoring"):
            self.critic.sync_params()
            step_batch = self.pipeline.compute_token_values(self.critic.chunks, step_batch, "value", Forward.values)
        kept, advantages, returns = [], [], []
        for each in step_batch.completions:
            scores = {name: array.astype(np.float64) for name, array in each.token_values.items()}
            rewards = np.zeros(len(each.tokens))
            if config.kl_coef:
                rewards -= config.kl_coef * (scores["policy"] - scores["reference"])
            rewards[-1] += np.nan_to_num(each.values["reward"])
            advantages.append(generalised_advantages(rewards, scores["value"], gamma=config.gamma, lam=config.lam))
            returns.append(advantages[-1] + scores["value"])
            # A completion that nothing could score is not one that scored 0.
            kept.append(bool(each.values["kept"]) and not np.isnan(each.values["reward"]))
        if config.whiten_advantages:
            advantages = whitened(advantages, kept)
        step_batch = step_batch.with_values({"kept": float(keep)} for keep in kept)
        return step_batch.with_token_values("advantage", advantages).with_token_values("return", returns)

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

    def get_batch(self, data_iterator: Batches, vp_stage: int | None = None) -> RolloutBatch:
        return self.rollout_batch(next(data_iterator))

    def forward_step(self, data_iterator: Batches, model: nn.Module) -> StageOutput:
        batch = self.get_batch(data_iterator, vp_stage_of(model))
        policy = Forward.run(model, batch.pack)
        return policy.hidden, lambda _: self.loss_func(batch, policy)

    def loss_func(self, batch: RolloutBatch, policy: Forward) -> LossOutput:
        config, pack = self.config, batch.pack
        logprobs, entropy, metrics = self.score_policy(batch, policy)
        old = batch.old_logprobs(logprobs)
        losses, clipping = self.policy_term(batch, logprobs)
        weights, correction = self.correct_rollout(batch, old)
        losses = losses * weights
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

    def critic_loss_func(self, batch: RolloutBatch, values: Tensor) -> LossOutput:
        old, returns = (batch.pack.token_values(name).double() for name in ("value", "return"))
        losses, clipped = policy_gradient.clipped_value_loss(values, old, returns, clip=self.config.cliprange_value)
        errors = returns - values.detach()
        moments = (returns, returns.square(), errors, errors.square())
        metrics = {name: mean(moment, batch.kept) for name, moment in zip(_MOMENTS, moments, strict=True)}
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
