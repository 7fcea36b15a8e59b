"""PPO (Schulman et al., 2017) with a critic that has its own optimizer."""

import dataclasses

import numpy as np
import torch
from torch import Tensor, nn

from swift_megatron.algorithms import policy_gradient
from swift_megatron.algorithms.advantages import generalised_advantages, whitened
from swift_megatron.engine.learner import Learner, Update
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.engine.units import Unit, continuations_of, with_token_values, with_values
from swift_megatron.metrics import MetricWindow, mean
from swift_megatron.trainers.base import Batches, StageOutput
from swift_megatron.trainers.online import MegatronOnlineTrainer, RolloutBatch
from swift_megatron.trainers.rollouts import Group
from swift_megatron.trainers.setup import Setup

_MOMENTS = ("critic/returns_mean", "critic/returns_square", "critic/error_mean", "critic/error_square")


class MegatronPPOTrainer(MegatronOnlineTrainer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.critic_recipe = setup.critic()

    def load_models(self) -> None:
        super().load_models()
        model = self.load_model(self.critic_recipe, trainable=True, lender=self.policy.model)
        for piece in model.pieces:
            if piece.name == "score.weight" and piece.name not in self.critic_recipe.files.shapes:
                # A random head's values would drown the rewards in the first advantages.
                piece.local.zero_()
        self.critic = self.learners["critic"] = Learner(model, self.config, self.config.critic_lr, self.total_steps)

    def with_advantages(self, units: list[Unit], groups: list[Group]) -> list[Unit]:
        config = self.config
        units = self.with_logprobs(units, kl_in_reward=config.kl_coef > 0)
        with self.stopwatch.phase("scoring"):
            self.critic.finish_weights()
            units = self.pipeline.annotate(self.critic.chunks, units, "value", Forward.values)
        kept, advantages, returns = [], [], []
        for each in continuations_of(units):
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
        units = with_values(units, ({"kept": float(keep)} for keep in kept))
        return with_token_values(with_token_values(units, "advantage", advantages), "return", returns)

    def optimise(self, units: list[Unit]) -> Update:
        self.forward_backward(self.critic, units, self.critic_forward_step, "value_loss")
        with self.stopwatch.phase("optimizer"):
            critic = self.critic.update(self.step)
        if critic.grad_norm is not None:
            self.record({"critic/grad_norm": mean(torch.tensor(critic.grad_norm, dtype=torch.float64))})
        if self.step >= self.config.critic_warmup_steps:
            policy = super().optimise(units)
            return policy if critic.grad_norm is not None else Update(None, policy.learning_rate)
        with torch.no_grad():
            super().measure(units)
        return critic

    def measure(self, units: list[Unit]) -> None:
        self.forward_backward(self.critic, units, self.critic_forward_step, "value_loss")
        super().measure(units)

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
        ratio = policy_gradient.importance_ratio(logprobs, old, pack.sequences, "token")
        bounds = {"low": config.epsilon, "high": config.epsilon_high}
        weights, correction = self.correct_rollout(batch, old)
        losses = policy_gradient.clipped_loss(ratio, batch.advantages, **bounds)
        losses = self.without_drifted(losses, batch, logprobs) * weights
        if config.entropy_coef and entropy is not None:
            losses = losses - config.entropy_coef * entropy
        clipping = policy_gradient.clip_metrics(ratio, batch.advantages, batch.kept, pack.sequences, **bounds)
        metrics |= correction | clipping
        metrics["policy/approx_kl"] = mean(policy_gradient.kl_estimate(old, logprobs.detach()), batch.kept)
        if self.reference_recipe:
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
