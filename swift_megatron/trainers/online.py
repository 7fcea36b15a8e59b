"""What GRPO and PPO share: rollouts that feed several steps, and the parts of the loss around the policy term."""

from abc import abstractmethod
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift_megatron.algorithms.policy_gradient import near_sampler
from swift_megatron.algorithms.policy_losses import PolicyLossInputs, token_losses
from swift_megatron.algorithms.rollout_correction import Mismatch, with_effective_sample_size
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.sharing import packed_length
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.learner import Learner
from swift_megatron.engine.scoring import Forward
from swift_megatron.models.model import ShardedModel
from swift_megatron.ops.logprobs import EntropyUse
from swift_megatron.rollout.collector import Group, Rollouts
from swift_megatron.rollout.metrics import completion_metrics, with_reward_deviations
from swift_megatron.tasks.setup import Setup
from swift_megatron.tasks.steps import prompts_per_rollout, steps_per_rollout
from swift_megatron.trainers.rlhf import MegatronRLHFTrainer
from swift_megatron.types import Sample
from swift_megatron.utils.metrics import Metric, maximum, mean, minimum

_TRAINING, _EVALUATION = 0, 1


@dataclass(frozen=True)
class RolloutBatch:
    """All tensors are [n], one entry for each completion token.

    Attributes:
        kept: False on completions that are left out of the loss, as by the overlong filter.
        sampled: The sampler's log-probs.
        old: The policy's when the rollout was drawn; None when it has not changed since.
    """

    pack: MicroBatch
    kept: Tensor
    advantages: Tensor
    sampled: Tensor
    old: Tensor | None

    def old_logprobs(self, current: Tensor) -> Tensor:
        return current.detach() if self.old is None else self.old


class MegatronOnlineTrainer(MegatronRLHFTrainer):
    """Each completion is a sample; neighbours with one prompt share it when they meet in a micro-batch."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.rollouts = Rollouts(setup, self.total_steps)
        self.prompts_per_rollout = prompts_per_rollout(self.config)
        self.steps_per_rollout = steps_per_rollout(self.config)
        self._rollout = StepBatch()
        self._steps_taken = 0
        self._completions: list[dict[str, Any]] = []

    @abstractmethod
    def with_advantages(self, step_batch: StepBatch, groups: list[Group]) -> StepBatch:
        """Attach the token values "advantage", and whatever else stays fixed while the rollout is used."""

    @abstractmethod
    def policy_loss(self, inputs: PolicyLossInputs) -> Tensor:
        """A hook: [n] a loss for each token. The KL term, filters, rollout correction and reduction follow it."""

    def load_models(self) -> None:
        self.rollouts.check_sampler()
        super().load_models()
        self.rollouts.load(self.policy, self.load_model, self.pipeline, self.stopwatch, self.folder, self._resident)

    def _resident(self) -> list[Learner | ShardedModel]:
        return [*self.learners.values(), *([self.reference] if self.reference else [])]

    def draw_groups(self) -> list[Group]:
        position = self.stream.position
        prompts = StepBatch(self.stream.take(self.prompts_per_rollout)).samples
        return self.rollouts.draw(prompts, self.config.num_generations, self.step, (_TRAINING, position))

    def next_step_batch(self) -> StepBatch:
        if not self._rollout:
            groups = self.draw_groups()
            self._rollout, self._steps_taken = self._scored(groups), 0
            if self.config.log_completions and self.topology.is_main:
                self._completions += self._completion_rows(groups, self._rollout)
        size = self.config.global_batch_size
        start = self._steps_taken * size % len(self._rollout)
        step_batch = StepBatch(self._rollout[start : start + size])
        self._steps_taken += 1
        if self._steps_taken == self.steps_per_rollout:
            self._rollout = StepBatch()
        return self._within_budget(step_batch)

    def evaluation_batch(self) -> StepBatch:
        config, prompts = self.config, super().evaluation_batch().samples
        if config.eval_iters > 0:
            # Batch sizes count completions.
            prompts = prompts[: -(-config.eval_iters * config.global_batch_size // config.num_generations_eval)]
        if not prompts:
            return StepBatch()
        # The same seeds every time, so that a change between evaluations is the policy's.
        groups = self.rollouts.draw(prompts, config.num_generations_eval, self.step, (_EVALUATION,))
        return self._within_budget(self._scored(groups))

    def prepare_step(self, step_batch: StepBatch) -> StepBatch:
        completions = step_batch.completions
        self.kept_tokens = max(1, sum(len(each.tokens) for each in completions if each.values["kept"]))
        self.record(completion_metrics(completions, self.rollouts.names))
        return step_batch

    def with_logprobs(self, step_batch: StepBatch, *, kl_in_reward: bool) -> StepBatch:
        """Attach the token values "policy" and "reference", each only if something will read it."""
        if self.steps_per_rollout > 1 or kl_in_reward:
            step_batch = self.with_policy(step_batch, self.config.temperature)
        return self.with_reference(step_batch, self.config.temperature) if self.reference_source else step_batch

    def rollout_batch(self, samples: list[Sample]) -> RolloutBatch:
        pack = self.pack(samples)
        return RolloutBatch(
            pack,
            kept=pack.sequences.spread(pack.values("kept") > 0),
            advantages=pack.token_values("advantage").double(),
            sampled=pack.token_values("sampled"),
            old=pack.token_values("policy") if self.steps_per_rollout > 1 else None,
        )

    def score_policy(self, batch: RolloutBatch, policy: Forward) -> tuple[Tensor, Tensor | None, dict[str, Metric]]:
        """Log-probs at the sampling temperature, and the entropy if the loss or the log wants it."""
        config = self.config
        use: EntropyUse = "loss" if config.entropy_coef else "metric" if config.log_entropy else "none"
        logprobs, entropy = policy.logprobs_and_entropy(config.temperature, use)
        if entropy is None:
            return logprobs, None, {}
        reductions = {"mean": mean, "max": maximum, "min": minimum}
        metrics = {f"entropy/entropy_{name}": reduce(entropy, batch.kept) for name, reduce in reductions.items()}
        return logprobs, entropy, metrics

    def correct_rollout(self, batch: RolloutBatch, old: Tensor) -> tuple[Tensor | float, dict[str, Metric]]:
        """Weights that make up for the sampler's log-probs differing from the trainer's, and the diagnostics."""
        config, mode = self.config, self.config.rollout_importance_sampling_mode
        if not mode and not config.log_rollout_offpolicy_metrics:
            return 1.0, {}
        mismatch = Mismatch.of(old, batch.sampled, batch.pack.sequences)
        weights, metrics = (
            mismatch.correction(mode, config.rollout_importance_sampling_threshold) if mode else (1.0, {})
        )
        return weights, metrics | mismatch.diagnostics()

    def policy_term(self, batch: RolloutBatch, logprobs: Tensor) -> tuple[Tensor, dict[str, Metric]]:
        """`policy_loss` of each token, or 0 where `--off_policy_sequence_mask_delta` drops it."""
        config, sequences = self.config, batch.pack.sequences
        old = batch.old_logprobs(logprobs).double()
        inputs = PolicyLossInputs(logprobs.double(), old, batch.advantages, config, sequences, batch.kept)
        overridden = not self.policy_loss.__module__.startswith("swift_megatron.")
        name = self.policy_loss.__qualname__ if overridden else " ".join(["--loss_type", *config.loss_type])
        losses, metrics = token_losses(self.policy_loss, inputs, name)
        if (delta := config.off_policy_sequence_mask_delta) is not None:
            losses = torch.where(near_sampler(logprobs, batch.sampled, batch.advantages, sequences, delta), losses, 0)
        return losses, metrics

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        return with_reward_deviations(with_effective_sample_size(values), self.rollouts.names)

    def summary(self) -> dict[str, str]:
        config = self.config
        sampler = f"vLLM ({config.vllm_mode})" if config.use_vllm else "built in"
        rollout = (
            f"{self.prompts_per_rollout} prompts x {config.num_generations}, used for {self.steps_per_rollout} step(s)"
        )
        return super().summary() | {"Sampler": sampler, "Rollout": rollout, "Rewards": ", ".join(self.rollouts.names)}

    def take_completions(self) -> list[dict[str, Any]]:
        rows, self._completions = self._completions, []
        return rows

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rollout": self._rollout.to_json(), "rollout_steps": self._steps_taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._rollout, self._steps_taken = StepBatch.from_json(state["rollout"]), state["rollout_steps"]

    def close(self) -> None:
        self.rollouts.sampler.close()

    def _scored(self, groups: list[Group]) -> StepBatch:
        """One unit for each completion, so that a step can end anywhere in a group."""
        step_batch = self.with_advantages(self._within_budget(self.rollouts.step_batch(groups)), groups)
        return StepBatch([sample] for sample in step_batch.samples)

    def _within_budget(self, step_batch: StepBatch) -> StepBatch:
        """Under a token budget the planner moves units freely, so join those that should share a prompt."""
        budget = self.config.max_tokens_per_microbatch
        if budget is None or not self.config.share_prompts:
            return step_batch
        joined = StepBatch()
        for pack_group in step_batch:
            same_prompt = joined and np.array_equal(joined[-1][0].prompt, pack_group[0].prompt)
            if same_prompt and packed_length(joined[-1] + pack_group, share_prompts=True) <= budget:
                joined[-1] = joined[-1] + pack_group
            else:
                joined.append(pack_group)
        return joined

    def _completion_rows(self, groups: list[Group], step_batch: StepBatch) -> list[dict[str, Any]]:
        drawn = [(group.prompt, *pair) for group in groups for pair in zip_longest(group.completions, group.reported)]
        return [
            {
                "prompt": prompt.columns["prompt"],
                "completion": self.rollouts.text(completion),
                "reward": each.values["reward"],
                "advantage": float(each.token_values["advantage"].mean()),
                "rewards": {name: each.values[f"rewards/{name}"] for name in self.rollouts.names},
                **({"extras": reported.extras} if reported and reported.extras else {}),
            }
            for (prompt, completion, reported), each in zip(drawn, step_batch.completions, strict=True)
        ]
