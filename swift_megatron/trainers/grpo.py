"""GRPO (Shao et al., 2024) and its variants: each completion is judged against the others for its prompt."""

import numpy as np
import torch
from torch import Tensor, nn

from swift_megatron.algorithms.advantages import Array, group_advantages, real_terms
from swift_megatron.algorithms.policy_gradient import LOG_RATIO_LIMIT, kl_estimate
from swift_megatron.algorithms.policy_losses import POLICY_LOSSES, PolicyLossInputs
from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.engine.batching.step_batch import Batch, StepBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, vp_stage_of
from swift_megatron.errors import RunError
from swift_megatron.rollout.episodes import Group
from swift_megatron.trainers.base import Batches, StageOutput
from swift_megatron.trainers.dataset_metrics import LossTerm
from swift_megatron.trainers.distillation.teacher import TEACHER, Teacher
from swift_megatron.trainers.online import MegatronOnlineTrainer, RolloutMicroBatch
from swift_megatron.types import Completion, Floats
from swift_megatron.utils.metrics import Metric, mean

# A group's first tokens have one entropy, which rounding must not put on both sides of the threshold.
_ENTROPY_TIE = 2e-6
# The token values of the teacher's log-prob minus the old policy's.
_TEACHER_GAP = "teacher_gap"


class MegatronGRPOTrainer(MegatronOnlineTrainer):
    """A subclass may override `advantages`, `policy_loss` and `custom_log`."""

    def advantages(self, rewards: Array, penalties: Array) -> Array:
        """[prompts, generations] advantages of a whole rollout. Every rank calls it, and must get the same result.

        Args:
            rewards: [prompts, generations, rewards] before `--reward_weights`; NaN where a reward gave None, and
                throughout for a dropped episode.
            penalties: [prompts, generations] what `--kl_in_reward` takes off each total reward; otherwise zeros.
        """
        config, weights = self.config, np.array(self.rollouts.reward_weights(self.config))
        return group_advantages(
            rewards, weights, penalties, estimator=config.advantage_estimator, scale=config.scale_rewards
        )

    def policy_loss(self, inputs: PolicyLossInputs) -> Tensor:
        """[n] a loss for each token: by default that of `--loss_type`, whose reduction applies either way."""
        return POLICY_LOSSES[self.config.loss_type[0]][0](inputs)

    @property
    def kl_in_reward(self) -> bool:
        return self.config.kl_in_reward and self.config.beta != 0

    def with_logprobs(self, rollout: ReplicaBatch) -> ReplicaBatch:
        rollout = super().with_logprobs(rollout)
        return self._with_teacher_gap(rollout, self.teacher) if self.teacher else rollout

    def with_advantages(self, rollout: ReplicaBatch, groups: list[Group]) -> ReplicaBatch:
        rewards = np.stack([group.rewards for group in groups])
        penalties = np.zeros(rewards.shape[:2])
        if self.kl_in_reward:
            gaps = (each.scored("policy") - each.scored("reference") for each in rollout.completions)
            sums = rollout.gather(gap.sum(dtype=np.float64) for gap in gaps)
            penalties = self.config.beta * np.reshape(sums, penalties.shape)
        advantages = self.advantages(rewards, penalties)
        self._check_shape("advantages", advantages, penalties.shape)
        advantages = np.asarray(advantages, np.float64).ravel()
        # With a faulty model's infinite score or log-prob, the step is skipped like any that is not finite.
        if not np.isfinite(advantages).all() and not np.isinf(rewards).any() and np.isfinite(penalties).all():
            raise RunError(
                f"{type(self).__name__}.advantages returned a value that is not finite. It must allow for a group of "
                "equal rewards, and for NaN where a reward gave None."
            )

        def of_tokens(each: Completion) -> Floats:
            taught = self.config.teacher_kl_coef * each.scored(_TEACHER_GAP) if self.teacher else 0
            return each.spread(advantages[int(each.values["index"])] + taught)

        return rollout.with_token_values("advantage", map(of_tokens, rollout.completions))

    def prepare_step(self, step_batch: StepBatch) -> StepBatch:
        step_batch = super().prepare_step(step_batch)
        self.selected_tokens = self.kept_tokens
        if self._is_real:
            step_batch = self._with_real_terms(step_batch)
        return self._with_uncertain_tokens(step_batch) if self.config.top_entropy_quantile < 1 else step_batch

    def get_batch(self, data_iterator: Batches, vp_stage: int | None = None) -> RolloutMicroBatch:
        return RolloutMicroBatch(self.pack(next(data_iterator)), reused=self.steps_per_rollout > 1)

    def forward_step(self, data_iterator: Batches, model: nn.Module) -> StageOutput:
        batch = self.get_batch(data_iterator, vp_stage_of(model))
        policy = Forward.run(model, batch.pack)
        return policy.hidden, lambda _: self.loss_func(batch, policy)

    def loss_func(self, batch: RolloutMicroBatch, policy: Forward) -> LossOutput:
        logprobs, entropy, entropy_metrics = self.policy_logprobs(batch, policy)
        old = batch.old_logprobs(logprobs)
        losses, clip_metrics = self.policy_term(batch, logprobs, old)
        kl, kl_metrics = self._kl_term(batch, logprobs)
        importance, correction_metrics = self.importance_weights(batch, old)
        selected = self._selected(batch)
        loss = self._reduce((torch.where(selected, losses, 0) + kl) * importance, batch)
        loss = loss - self._entropy_bonus(entropy, selected)
        if self._is_real:
            loss = loss + batch.pack.values("group_loss").sum()
        metrics = entropy_metrics | kl_metrics | clip_metrics | correction_metrics | self._teacher_metrics(batch)
        return self.step_loss(batch.pack, loss, metrics)

    def loss_terms(self, shares: dict[str, float]) -> list[LossTerm] | None:
        config = self.config
        across_groups = config.scale_rewards not in ("group", "none") or config.top_entropy_quantile < 1
        # A count of 1 may stand for 0.
        if across_groups or config.entropy_coef or self._is_real or self.kept_tokens == 1:
            return None
        by_sequence = POLICY_LOSSES[config.loss_type[0]][1] in ("sequence_mean", "max_length")
        return [LossTerm("loss", shares["loss"], self.totals.samples if by_sequence else self.kept_tokens)]

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        return super().custom_log(values)

    def _with_teacher_gap(self, rollout: ReplicaBatch, teacher: Teacher) -> ReplicaBatch:
        """Both log-probs are at one temperature, so that a student that equals its teacher stays where it is."""
        temperature = self.config.temperature if teacher.takes_temperature else 1.0
        with self.stopwatch.phase("teacher"):
            scored = teacher.with_logprobs(rollout, temperature)
        has_old = self.steps_per_rollout > 1 or self.kl_in_reward
        if not has_old or temperature != self.config.temperature:
            scored = self._with_present(scored, "policy", temperature)
        gaps = (each.token_values[TEACHER] - each.token_values["policy"] for each in scored.completions)
        return rollout.with_token_values(_TEACHER_GAP, gaps)

    def _teacher_metrics(self, batch: RolloutMicroBatch) -> dict[str, Metric]:
        # A resumed rollout may be from before the run had a teacher.
        if not self.teacher or any(_TEACHER_GAP not in each.token_values for each in batch.pack.completions):
            return {}
        gap = batch.pack.token_values(_TEACHER_GAP).double().clamp(max=LOG_RATIO_LIMIT)
        return {"teacher_kl": mean(gap.expm1() - gap, batch.kept)}

    def _with_present(self, step_batch: Batch, name: str, temperature: float) -> Batch:
        """Attach the policy's log-probs. Unlike `with_policy`, it leaves the routing that R2 has recorded alone."""
        with self.stopwatch.phase("scoring"):
            self.policy.sync_params()
            return self._compute_logprobs(self.policy.chunks, step_batch, name, temperature)

    @property
    def _is_real(self) -> bool:
        return self.config.loss_type == ["real"]

    def _with_real_terms(self, step_batch: StepBatch) -> StepBatch:
        """A group may span micro-batches and replicas, so its loss and slopes are found before the step's passes."""
        config, training = self.config, torch.is_grad_enabled()
        tau, size = config.real_tau, config.num_generations if training else config.num_generations_eval
        # Until the rollout's first update, and in evaluation, the policy is the old one and every score is 0.
        moved = training and self._steps_taken > 1
        scored = self._with_present(step_batch, "present", config.temperature) if moved else step_batch

        def row(each: Completion) -> list[float]:
            own = each.values
            counts = bool(own["kept"] and own["length"] and not np.isnan(own["reward"]))
            shift = (each.scored("present") - each.scored("policy")).mean(dtype=np.float64) if moved and counts else 0
            positive = bool((each.scored("advantage") > 0).any())
            return [own["index"], own["index"] // size, positive, own["length"], counts, shift / tau]

        rows = np.reshape(scored.gather(map(row, scored.completions)), (-1, 6))
        groups_in_step = max(1, len(np.unique(rows[:, 1])))
        places, groups, positive, lengths, _, scores = rows[rows[:, 4] > 0].T
        shares, slopes = real_terms(scores, positive > 0, groups.astype(np.int64))
        # The reduction divides by the step's tokens.
        advantages = -slopes / (tau * lengths) * self.kept_tokens / groups_in_step
        share_at, advantage_at = (dict(zip(places, each, strict=True)) for each in (shares, advantages))
        completions = step_batch.completions
        step_batch = step_batch.with_values(
            {"group_loss": share_at.get(each.values["index"], 0.0) / groups_in_step} for each in completions
        )
        spread = (each.spread(advantage_at.get(each.values["index"], 0.0)) for each in completions)
        return step_batch.with_token_values("advantage", spread)

    def _kl_term(self, batch: RolloutMicroBatch, logprobs: Tensor) -> tuple[Tensor | float, dict[str, Metric]]:
        if not self.reference_source:
            return 0.0, {}
        in_loss = self.config.beta and not self.config.kl_in_reward
        kl = kl_estimate(logprobs if in_loss else logprobs.detach(), batch.pack.token_values("reference"))
        return self.config.beta * kl if in_loss else 0.0, {"kl": mean(kl, batch.kept)}

    def _selected(self, batch: RolloutMicroBatch) -> Tensor:
        """The tokens that get the policy term and the entropy bonus."""
        if self.config.top_entropy_quantile == 1:
            return batch.kept
        return batch.kept & (batch.pack.token_values("uncertain") > 0)

    def _entropy_bonus(self, entropy: Tensor | None, selected: Tensor) -> Tensor | float:
        if entropy is None or not self.config.entropy_coef:
            return 0.0
        return self.config.entropy_coef * torch.where(selected, entropy, 0).sum() / self.selected_tokens

    def _reduce(self, losses: Tensor, batch: RolloutMicroBatch) -> Tensor:
        """This micro-batch's share of the step's loss."""
        losses, samples = torch.where(batch.kept, losses, 0), max(1, self.totals.samples)
        match POLICY_LOSSES[self.config.loss_type[0]][1]:
            case "sequence_mean":
                return batch.pack.sequences.mean(losses).sum() / samples
            case "max_length":
                return losses.sum() / (samples * self.config.most_sampled_tokens)
        return losses.sum() / self.kept_tokens

    def _with_uncertain_tokens(self, step_batch: StepBatch) -> StepBatch:
        """Mark the step's share of tokens with the highest entropy, which takes a forward-only pass over the step."""

        def entropy(forward: Forward) -> Tensor:
            values = forward.logprobs_and_entropy(self.config.temperature, "metric")[1]
            assert values is not None
            return values

        with self.stopwatch.phase("scoring"):
            self.policy.sync_params()
            scored = self.pipeline.compute_token_values(self.policy.chunks, step_batch, "entropy", entropy)
        own = (each.scored("entropy") if each.values["kept"] else None for each in scored.completions)
        kept = [values for values in scored.gather(own) if values is not None and len(values)]
        threshold = np.inf
        if kept:
            threshold = float(np.quantile(np.concatenate(kept), 1 - self.config.top_entropy_quantile)) - _ENTROPY_TIE
            self.selected_tokens = max(1, sum(int(np.count_nonzero(values >= threshold)) for values in kept))
            self.record({"entropy/entropy_threshold": mean(torch.tensor(threshold))})
        uncertain = (each.token_values["entropy"] >= threshold for each in scored.completions)
        return step_batch.with_token_values("uncertain", uncertain)
