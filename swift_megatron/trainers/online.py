"""What GRPO and PPO share: rollouts that feed several steps, and the parts of the loss around the policy term."""

from abc import abstractmethod
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift_megatron.algorithms.policy_gradient import near_sampler
from swift_megatron.algorithms.rollout_correction import Mismatch, with_effective_sample_size
from swift_megatron.engine.learner import Learner
from swift_megatron.engine.micro_batch import MicroBatch
from swift_megatron.engine.scoring import Forward
from swift_megatron.engine.sharing import packed_length
from swift_megatron.engine.units import Unit, continuations_of, samples_of, units_from_json, units_to_json
from swift_megatron.metrics import Metric, maximum, mean, minimum
from swift_megatron.models.model import ShardedModel
from swift_megatron.ops.logprobs import EntropyUse
from swift_megatron.trainers.rlhf import MegatronRLHFTrainer
from swift_megatron.trainers.rollout_metrics import completion_metrics, with_reward_deviations
from swift_megatron.trainers.rollouts import Group, Rollouts
from swift_megatron.trainers.setup import Setup
from swift_megatron.trainers.steps import prompts_per_rollout, steps_per_rollout
from swift_megatron.types import Sample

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
        self._rollout: list[Unit] = []
        self._steps_taken = 0
        self._completions: list[dict[str, Any]] = []

    @abstractmethod
    def with_advantages(self, units: list[Unit], groups: list[Group]) -> list[Unit]:
        """Attach the token values "advantage", and whatever else stays fixed while the rollout is used."""

    def load_models(self) -> None:
        self.rollouts.check_sampler()
        super().load_models()
        self.rollouts.load(self.policy, self.load_model, self.pipeline, self.stopwatch, self.folder, self._resident)

    def _resident(self) -> list[Learner | ShardedModel]:
        return [*self.learners.values(), *([self.reference] if self.reference else [])]

    def draw_groups(self) -> list[Group]:
        position = self.stream.position
        prompts = samples_of(self.stream.take(self.prompts_per_rollout))
        return self.rollouts.draw(prompts, self.config.num_generations, self.step, (_TRAINING, position))

    def next_units(self) -> list[Unit]:
        if not self._rollout:
            groups = self.draw_groups()
            self._rollout, self._steps_taken = self._scored(groups), 0
            if self.config.log_completions and self.topology.is_main:
                self._completions += self._completion_rows(groups, self._rollout)
        size = self.config.global_batch_size
        start = self._steps_taken * size % len(self._rollout)
        units = self._rollout[start : start + size]
        self._steps_taken += 1
        if self._steps_taken == self.steps_per_rollout:
            self._rollout = []
        return self._within_budget(units)

    def evaluation_units(self) -> list[Unit]:
        config, prompts = self.config, samples_of(super().evaluation_units())
        if config.eval_iters > 0:
            # Batch sizes count completions.
            prompts = prompts[: -(-config.eval_iters * config.global_batch_size // config.num_generations_eval)]
        if not prompts:
            return []
        # The same seeds every time, so that a change between evaluations is the policy's.
        groups = self.rollouts.draw(prompts, config.num_generations_eval, self.step, (_EVALUATION,))
        return self._within_budget(self._scored(groups))

    def prepare_step(self, units: list[Unit]) -> list[Unit]:
        completions = continuations_of(units)
        self.kept_tokens = max(1, sum(len(each.tokens) for each in completions if each.values["kept"]))
        self.record(completion_metrics(completions, self.rollouts.names))
        return units

    def with_logprobs(self, units: list[Unit], *, kl_in_reward: bool) -> list[Unit]:
        """Attach the token values "policy" and "reference", each only if something will read it."""
        if self.steps_per_rollout > 1 or kl_in_reward:
            units = self.with_policy(units, self.config.temperature)
        return self.with_reference(units, self.config.temperature) if self.reference_recipe else units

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

    def without_drifted(self, losses: Tensor, batch: RolloutBatch, logprobs: Tensor) -> Tensor:
        delta = self.config.off_policy_sequence_mask_delta
        if delta is None:
            return losses
        near = near_sampler(logprobs, batch.sampled, batch.advantages, batch.pack.sequences, delta)
        return torch.where(near, losses, 0)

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
        return super().state_dict() | {"rollout": units_to_json(self._rollout), "rollout_steps": self._steps_taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._rollout, self._steps_taken = units_from_json(state["rollout"]), state["rollout_steps"]

    def close(self) -> None:
        self.rollouts.sampler.close()

    def _scored(self, groups: list[Group]) -> list[Unit]:
        """One unit for each completion, so that a step can end anywhere in a group."""
        units = self.with_advantages(self._within_budget(self.rollouts.units(groups)), groups)
        return [[sample] for sample in samples_of(units)]

    def _within_budget(self, units: list[Unit]) -> list[Unit]:
        """Under a token budget the planner moves units freely, so join those that should share a prompt."""
        budget = self.config.max_tokens_per_microbatch
        if budget is None or not self.config.share_prompts:
            return units
        joined: list[Unit] = []
        for unit in units:
            same_prompt = joined and np.array_equal(joined[-1][0].prompt, unit[0].prompt)
            if same_prompt and packed_length(joined[-1] + unit, share_prompts=True) <= budget:
                joined[-1] = joined[-1] + unit
            else:
                joined.append(unit)
        return joined

    def _completion_rows(self, groups: list[Group], units: list[Unit]) -> list[dict[str, Any]]:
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
            for (prompt, completion, reported), each in zip(drawn, continuations_of(units), strict=True)
        ]
