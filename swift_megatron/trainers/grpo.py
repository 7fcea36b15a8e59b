"""GRPO (Shao et al., 2024) and its variants: each completion is judged against the others for its prompt."""

import numpy as np
import torch
from torch import Tensor, nn

from swift_megatron.algorithms import policy_gradient
from swift_megatron.algorithms.advantages import group_advantages
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.rollout.collector import Group
from swift_megatron.trainers.base import Batches, StageOutput
from swift_megatron.trainers.online import MegatronOnlineTrainer, RolloutBatch
from swift_megatron.utils.metrics import Metric, mean

# A group's first tokens have one entropy, which rounding must not put on both sides of the threshold.
_ENTROPY_TIE = 2e-6


class MegatronGRPOTrainer(MegatronOnlineTrainer):
    def draw_groups(self) -> list[Group]:
        first = super().draw_groups()
        if not self.config.dynamic_sample:
            return first
        # A group of equal rewards teaches nothing, so replace it with one for a fresh prompt (DAPO).
        useful = [group for group in first if group.spread > 0]
        for _ in range(self.config.max_resample_times):
            if len(useful) < len(first):
                useful += [group for group in super().draw_groups() if group.spread > 0]
        return useful[: len(first)] if len(useful) >= len(first) else first

    def with_advantages(self, step_batch: StepBatch, groups: list[Group]) -> StepBatch:
        config = self.config
        rewards = np.stack([group.rewards for group in groups])
        penalty = np.zeros(rewards.shape[:2])
        penalised = config.kl_in_reward and config.beta != 0
        step_batch = self.with_logprobs(step_batch, kl_in_reward=penalised)
        if penalised:
            gaps = [each.token_values["policy"] - each.token_values["reference"] for each in step_batch.completions]
            penalty = config.beta * np.reshape([gap.sum(dtype=np.float64) for gap in gaps], penalty.shape)
        advantages = group_advantages(
            rewards,
            np.array(config.reward_weights),
            penalty,
            estimator=config.advantage_estimator,
            scale=config.scale_rewards,
        )
        lengths = [len(each.tokens) for each in step_batch.completions]
        return step_batch.with_token_values("advantage", map(np.full, lengths, advantages.flat))

    def prepare_step(self, step_batch: StepBatch) -> StepBatch:
        step_batch = super().prepare_step(step_batch)
        self.selected_tokens = self.kept_tokens
        return self._with_uncertain_tokens(step_batch) if self.config.top_entropy_quantile < 1 else step_batch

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
        losses, clipping = self._policy_losses(batch, logprobs, old)
        selected = batch.kept & (pack.token_values("uncertain") > 0) if config.top_entropy_quantile < 1 else batch.kept
        losses = torch.where(selected, self.without_drifted(losses, batch, logprobs), 0)
        if self.reference_source:
            in_loss = bool(config.beta) and not config.kl_in_reward
            with torch.set_grad_enabled(in_loss and torch.is_grad_enabled()):
                kl = policy_gradient.kl_estimate(logprobs, pack.token_values("reference"))
            metrics["kl"] = mean(kl, batch.kept)
            if in_loss:
                losses = losses + config.beta * kl
        weights, correction = self.correct_rollout(batch, old)
        loss = self._step_share(torch.where(batch.kept, losses * weights, 0), batch)
        if config.entropy_coef and entropy is not None:
            loss = loss - config.entropy_coef * torch.where(selected, entropy, 0).sum() / self.selected_tokens
        return self.step_loss(pack, loss, metrics | clipping | correction)

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        return super().custom_log(values)

    def _policy_losses(self, batch: RolloutBatch, logprobs: Tensor, old: Tensor) -> tuple[Tensor, dict[str, Metric]]:
        config, advantages, sequences = self.config, batch.advantages, batch.pack.sequences
        ratio = policy_gradient.importance_ratio(logprobs, old, sequences, config.importance_sampling_level)
        if config.loss_type == ["sapo"]:
            return policy_gradient.sapo_loss(ratio, advantages, tau_pos=config.tau_pos, tau_neg=config.tau_neg), {}
        if config.loss_type == ["cispo"]:
            losses = policy_gradient.cispo_loss(ratio, advantages, logprobs, cap=config.epsilon_high)
            return losses, {"cispo_clip_ratio": mean((ratio > config.epsilon_high) & (advantages > 0), batch.kept)}
        bounds = {"low": config.epsilon, "high": config.epsilon_high}
        losses = policy_gradient.clipped_loss(ratio, advantages, cap=config.delta, **bounds)
        return losses, policy_gradient.clip_metrics(ratio, advantages, batch.kept, sequences, **bounds)

    def _step_share(self, losses: Tensor, batch: RolloutBatch) -> Tensor:
        match self.config.loss_type:
            case ["grpo" | "sapo"]:
                return batch.pack.sequences.mean(losses).sum() / self.totals.samples
            case ["dr_grpo"]:
                return losses.sum() / (self.totals.samples * self.config.max_completion_length)
        return losses.sum() / self.kept_tokens

    def _with_uncertain_tokens(self, step_batch: StepBatch) -> StepBatch:
        """Mark the step's share of tokens with the highest entropy. The threshold needs a sweep of the whole step."""

        def entropy(forward: Forward) -> Tensor:
            values = forward.logprobs_and_entropy(self.config.temperature, "metric")[1]
            assert values is not None
            return values

        with self.stopwatch.phase("scoring"):
            self.policy.sync_params()
            completions = self.pipeline.compute_token_values(
                self.policy.chunks, step_batch, "entropy", entropy
            ).completions
        kept = [each.token_values["entropy"] for each in completions if each.values["kept"]]
        threshold = np.inf
        if kept:
            threshold = float(np.quantile(np.concatenate(kept), 1 - self.config.top_entropy_quantile)) - _ENTROPY_TIE
            self.selected_tokens = max(1, sum(int(np.count_nonzero(values >= threshold)) for values in kept))
            self.record({"entropy/entropy_threshold": mean(torch.tensor(threshold))})
        uncertain = (each.token_values["entropy"] >= threshold for each in completions)
        return step_batch.with_token_values("uncertain", uncertain)
