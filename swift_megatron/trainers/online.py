"""What GRPO and PPO share: the parts of the loss around the policy term."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from swift_megatron.algorithms.policy_gradient import near_sampler
from swift_megatron.algorithms.policy_losses import PolicyLossInputs, token_losses
from swift_megatron.algorithms.rollout_correction import Mismatch
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.engine.scoring import Forward
from swift_megatron.ops.logprobs import EntropyUse
from swift_megatron.rollout.episodes import Group
from swift_megatron.trainers.rollouts import MegatronRolloutTrainer
from swift_megatron.utils.metrics import Metric, maximum, mean, minimum


@dataclass(frozen=True)
class RolloutMicroBatch:
    """A micro-batch. Its tensors are [n], one entry for each scored token, and exist on the last stage only.

    Attributes:
        reused: Whether the rollout feeds several updates, and so has the log-probs from before the first.
    """

    pack: MicroBatch
    reused: bool

    @cached_property
    def kept(self) -> Tensor:
        """False on completions that are left out of the loss, as by the overlong filter."""
        return self.pack.sequences.spread(self.pack.values("kept") > 0)

    @cached_property
    def advantages(self) -> Tensor:
        return self.pack.token_values("advantage").double()

    @cached_property
    def sampled(self) -> Tensor:
        """The sampler's log-probs."""
        return self.pack.token_values("sampled")

    @cached_property
    def stale(self) -> Tensor | None:
        """True on completions that older weights sampled; None if there are none."""
        stale = [each.values.get("staleness", 0) > 0 for each in self.pack.completions]
        return self.pack.sequences.spread(self.pack.tensor(stale, torch.bool)) if any(stale) else None

    def old_logprobs(self, current: Tensor) -> Tensor:
        """Those of the policy before the rollout's first update, which the ratio is clipped around."""
        return self.pack.token_values("policy") if self.reused else current.detach()


class MegatronOnlineTrainer(MegatronRolloutTrainer):
    """Learns from advantages, by a policy gradient."""

    def score_rollout(self, rollout: ReplicaBatch, groups: list[Group]) -> ReplicaBatch:
        return self.with_advantages(self.with_logprobs(rollout), groups)

    def with_logprobs(self, rollout: ReplicaBatch) -> ReplicaBatch:
        """Attach the old log-probs, as "policy", and the reference's, each only if something will read it."""
        if self.steps_per_rollout > 1 or self.kl_in_reward:
            rollout = self.with_policy(rollout, self.config.temperature)
        return self.with_reference(rollout, self.config.temperature) if self.reference_source else rollout

    def with_policy(self, step_batch: Any, temperature: float = 1.0) -> Any:
        """Under R2, the routers' choices in this pass are attached too."""
        score = partial(super().with_policy, step_batch, temperature)
        records = self.config.router_replay_mode == "R2" and self.steps_per_rollout > 1
        return self._router_replay.record(score) if self._router_replay and records else score()

    @property
    @abstractmethod
    def kl_in_reward(self) -> bool:
        """Whether the advantages read the policy's and the reference's log-probs."""

    @abstractmethod
    def with_advantages(self, rollout: ReplicaBatch, groups: list[Group]) -> ReplicaBatch:
        """Attach the token values "advantage", and whatever else stays fixed while the rollout is used."""

    @abstractmethod
    def policy_loss(self, inputs: PolicyLossInputs) -> Tensor:
        """[n] a loss for each token. The KL term, filters, rollout correction and reduction follow it."""

    def policy_logprobs(
        self, batch: RolloutMicroBatch, policy: Forward
    ) -> tuple[Tensor, Tensor | None, dict[str, Metric]]:
        """Log-probs at the sampling temperature, and the entropy if the loss or the log wants it."""
        config = self.config
        use: EntropyUse = "loss" if config.entropy_coef else "metric" if config.log_entropy else "none"
        logprobs, entropy = policy.logprobs_and_entropy(config.temperature, use)
        if entropy is None:
            return logprobs, None, {}
        reductions = {"mean": mean, "max": maximum, "min": minimum}
        metrics = {f"entropy/entropy_{name}": reduce(entropy, batch.kept) for name, reduce in reductions.items()}
        return logprobs, entropy, metrics

    def policy_term(self, batch: RolloutMicroBatch, logprobs: Tensor, old: Tensor) -> tuple[Tensor, dict[str, Metric]]:
        """`policy_loss` of each token, or 0 where `--off_policy_sequence_mask_delta` drops it."""
        config, sequences = self.config, batch.pack.sequences
        inputs = PolicyLossInputs(logprobs.double(), old.double(), batch.advantages, config, sequences, batch.kept)
        overridden = not self.policy_loss.__module__.startswith("swift_megatron.")
        name = self.policy_loss.__qualname__ if overridden else " ".join(["--loss_type", *config.loss_type])
        losses, metrics = token_losses(self.policy_loss, inputs, name)
        if (delta := config.off_policy_sequence_mask_delta) is not None and not self._other_temperature:
            losses = torch.where(near_sampler(logprobs, batch.sampled, batch.advantages, sequences, delta), losses, 0)
        return losses, metrics

    def importance_weights(self, batch: RolloutMicroBatch, old: Tensor) -> tuple[Tensor | float, dict[str, Metric]]:
        """Weights that make up for the sampler's log-probs differing from the trainer's, and the diagnostics.

        A stale token always has one: the decoupled objective's, which a correction mode truncates or masks. An
        evaluation at its own temperature differs on purpose, and has neither.
        """
        config, mode = self.config, self.config.rollout_importance_sampling_mode
        logged = mode or config.log_rollout_offpolicy_metrics
        if self._other_temperature:
            return 1.0, {}
        mismatch = Mismatch.of(old, batch.sampled, batch.pack.sequences)
        weights, metrics = (
            mismatch.correction(mode, config.rollout_importance_sampling_threshold) if mode else (1.0, {})
        )
        if batch.stale is not None:
            weights = mismatch.decoupled(batch.stale, weights if mode else None)
        return weights, metrics | (mismatch.diagnostics() if logged else mismatch.essentials())
