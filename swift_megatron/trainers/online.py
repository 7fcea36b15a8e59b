"""What GRPO and PPO share: rollouts that feed several steps, and the parts of the loss around the policy term."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift_megatron.algorithms.advantages import centre, total_rewards
from swift_megatron.algorithms.policy_gradient import near_sampler
from swift_megatron.algorithms.rollout_correction import Mismatch, with_effective_sample_size
from swift_megatron.engine.micro_batch import MicroBatch, packed_length
from swift_megatron.engine.scoring import Forward
from swift_megatron.engine.units import Unit, continuations_of, samples_of, units_from_json, units_to_json
from swift_megatron.metrics import Metric, maximum, mean, minimum, total
from swift_megatron.trainers.rlhf import MegatronRLHFTrainer
from swift_megatron.trainers.rollouts import Group, Rollouts
from swift_megatron.trainers.setup import Setup
from swift_megatron.types import Continuation, Sample

_TRAINING, _EVALUATION = 0, 1


@dataclass(frozen=True)
class RolloutBatch:
    """All tensors are [n], one entry for each completion token.

    Attributes:
        kept: False on completions that the overlong filter took out of the loss.
        sampled: The sampler's log-probs.
        old: The policy's when the rollout was drawn; None when it has not changed since.
    """

    pack: MicroBatch
    kept: Tensor
    advantages: Tensor
    sampled: Tensor
    old: Tensor | None


class MegatronOnlineTrainer(MegatronRLHFTrainer):
    """Each completion is a sample; neighbours with one prompt share it when they meet in a micro-batch."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.rollouts = Rollouts(setup, self.total_steps)
        self._rollout: list[Unit] = []
        self._steps_taken = 0
        self._completions: list[dict[str, Any]] = []

    @abstractmethod
    def passes_per_rollout(self) -> int: ...

    @abstractmethod
    def with_advantages(self, units: list[Unit], groups: list[Group]) -> list[Unit]:
        """Attach the token values "advantage", and whatever else stays fixed while the rollout is used."""

    def load_models(self) -> None:
        super().load_models()
        self.rollouts.load(self.policy, self.load_model, self.pipeline, self.stopwatch, self.folder)

    @property
    def prompts_per_rollout(self) -> int:
        return self.config.generation_batch_size // self.config.num_generations

    @property
    def steps_per_rollout(self) -> int:
        return self.config.steps_per_generation * self.passes_per_rollout()

    def count_steps(self) -> int:
        return self.config.train_iters or -(-self.epoch_units() // self.prompts_per_rollout) * self.steps_per_rollout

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
        prompts = samples_of(super().evaluation_units())
        if not prompts:
            return []
        # The same seeds every time, so that a change between evaluations is the policy's.
        groups = self.rollouts.draw(prompts, self.config.num_generations_eval, self.step, (_EVALUATION,))
        return self._within_budget(self._scored(groups))

    def prepare_step(self, units: list[Unit]) -> list[Unit]:
        completions = continuations_of(units)
        self.kept_tokens = max(1, sum(len(each.tokens) for each in completions if each.values["kept"]))
        self.record(self._reward_metrics(completions))
        return units

    def rollout_batch(self, samples: list[Sample], *, off_policy: bool) -> RolloutBatch:
        pack = self.pack(samples)
        return RolloutBatch(
            pack,
            kept=pack.sequences.spread(pack.values("kept") > 0),
            advantages=pack.token_values("advantage").double(),
            sampled=pack.token_values("sampled"),
            old=pack.token_values("policy") if off_policy else None,
        )

    def score_policy(self, batch: RolloutBatch, policy: Forward) -> tuple[Tensor, Tensor | None, dict[str, Metric]]:
        """Log-probs at the sampling temperature, and the entropy if the loss or the log wants it."""
        config = self.config
        use = "loss" if config.entropy_coef else "metric" if config.log_entropy else "none"
        logprobs, entropy = policy.logprobs_and_entropy(config.temperature, use)  # type: ignore[arg-type]
        if entropy is None:
            return logprobs, None, {}
        reductions = {"mean": mean, "max": maximum, "min": minimum}
        return (
            logprobs,
            entropy,
            {f"entropy/entropy_{name}": of(entropy, batch.kept) for name, of in reductions.items()},
        )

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
        return torch.where(
            near_sampler(logprobs, batch.sampled, batch.advantages, batch.pack.sequences, delta), losses, 0
        )

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        values = with_effective_sample_size(values)
        for name in self.rollouts.names:
            if count := values.pop(f"rewards/{name}/count", 0):
                variance = values.pop(f"rewards/{name}/square") - values[f"rewards/{name}/mean"] ** 2
                if count > 1:
                    values[f"rewards/{name}/std"] = math.sqrt(max(variance, 0.0) * count / (count - 1))
        return values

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
        units = []
        for group in groups:
            totals = total_rewards(group.rewards, np.array(self.config.reward_weights))
            spread = centre(totals, axis=None)[1].item() if len(totals) > 1 else math.nan
            for completion, reward, rewards in zip(
                group.completions, totals.tolist(), group.rewards.tolist(), strict=True
            ):
                values = {f"rewards/{name}": value for name, value in zip(self.rollouts.names, rewards, strict=True)}
                values |= {"reward": reward, "group_std": spread, "truncated": float(completion.truncated)}
                values["kept"] = float(not (self.config.overlong_filter and completion.truncated))
                weights = np.ones(len(completion.tokens), np.float32)
                answer = Continuation(completion.tokens, weights, {"sampled": completion.logprobs}, values)
                units.append([Sample(group.prompt.row, group.prompt.prompt, (answer,))])
        return self.with_advantages(units, groups)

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

    def _reward_metrics(self, completions: list[Continuation]) -> dict[str, Metric]:
        def column(name: str) -> tuple[Tensor, Tensor]:
            values = torch.tensor([each.values[name] for each in completions], dtype=torch.float64)
            return values, ~values.isnan()

        lengths = torch.tensor([len(each.tokens) for each in completions])
        spread, has_spread = column("group_std")
        metrics = {
            "reward": mean(*column("reward")),
            "reward_std": mean(spread, has_spread),
            "frac_reward_zero_std": mean(spread == 0, has_spread),
            "completions/mean_length": mean(lengths),
            "completions/max_length": maximum(lengths),
            "completions/min_length": minimum(lengths),
            "completions/clipped_ratio": mean(*column("truncated")),
        }
        for name in (f"rewards/{name}" for name in self.rollouts.names):
            values, present = column(name)
            metrics[f"{name}/mean"], metrics[f"{name}/square"] = mean(values, present), mean(values.square(), present)
            metrics[f"{name}/count"] = total(present, present)
        return metrics

    def _completion_rows(self, groups: list[Group], units: list[Unit]) -> list[dict[str, Any]]:
        drawn = [(group.prompt, completion) for group in groups for completion in group.completions]
        return [
            {
                "prompt": prompt.columns["prompt"],
                "completion": self.rollouts.text(completion),
                "reward": each.values["reward"],
                "advantage": float(each.token_values["advantage"].mean()),
                "rewards": {name: each.values[f"rewards/{name}"] for name in self.rollouts.names},
            }
            for (prompt, completion), each in zip(drawn, continuations_of(units), strict=True)
        ]
