"""What GRPO and PPO share: the RL loop, and the parts of the loss around the policy term."""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from swift_megatron.algorithms.policy_gradient import near_sampler
from swift_megatron.algorithms.policy_losses import PolicyLossInputs, token_losses
from swift_megatron.algorithms.rollout_correction import Mismatch, with_effective_sample_size
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.learner import Learner, Update
from swift_megatron.engine.router_replay import RouterReplay, decoded
from swift_megatron.engine.scoring import Forward
from swift_megatron.models.model import ShardedModel
from swift_megatron.ops.logprobs import EntropyUse
from swift_megatron.rollout.asynchronous.multi_turn import AsynchronousMultiTurnSource
from swift_megatron.rollout.asynchronous.source import AsynchronousSource
from swift_megatron.rollout.completion_rows import completion_row
from swift_megatron.rollout.episodes import Group, training_sample
from swift_megatron.rollout.metrics import DROPPED, completion_metrics, with_failures_per_call, with_reward_stds
from swift_megatron.rollout.multi_turn import MultiTurnSource
from swift_megatron.rollout.routed_experts import held_indices, require_experts
from swift_megatron.rollout.source import RolloutSource, TrainerResources
from swift_megatron.rollout.synchronous import SynchronousSource
from swift_megatron.tasks.setup import Setup
from swift_megatron.tasks.steps import prompts_per_rollout, steps_per_rollout
from swift_megatron.trainers.base import Totals
from swift_megatron.trainers.distillation.create import create_teacher
from swift_megatron.trainers.rlhf import MegatronRLHFTrainer
from swift_megatron.types import TEACHER_IDS, ExpertIndices, Sample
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


class MegatronOnlineTrainer(MegatronRLHFTrainer):
    """Each episode is a sample; neighbours with one prompt share it when they meet in a micro-batch.

    Attributes:
        rollouts: The source of episodes. Another may take its place before `load`.
        teacher: If the run has one.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        source: type[SynchronousSource] = MultiTurnSource if self.config.plays_episodes else SynchronousSource
        if self.config.async_generate:
            source = AsynchronousMultiTurnSource if self.config.plays_episodes else AsynchronousSource
        self.rollouts: RolloutSource = source(setup, self.stream, self.total_steps)
        self.teacher = create_teacher(setup)
        self.teacher_source = self.teacher.source if self.teacher else None
        self.steps_per_rollout = steps_per_rollout(self.config)
        self._rollout: ReplicaBatch | None = None
        self._steps_taken = 0
        self._router_replay: RouterReplay | None = None
        self._completions: list[dict[str, Any]] = []

    def train_step(self) -> Update:
        """One turn of the RL loop. A rollout feeds `steps_per_rollout` updates."""
        if self._rollout is None:
            # A reward function may use torch's generator too.
            self.topology.seed_step(self.config.seed, self.step)
            self.rollouts.sync(self.step)  # Give the sampler the weights of the last update.
            groups = self.rollouts.next_groups()  # Collect episodes with their rewards.
            self.record(self.rollouts.take_metrics())
            rollout = self.with_logprobs(self._own_share(groups, self.config.global_batch_size))
            self._rollout, self._steps_taken = self.with_advantages(rollout, groups), 0
            self._log_completions(self._rollout, groups)
            del groups  # From here on, a rank holds only what it trains on.
        return super().train_step()  # Update, on `next_step_batch`.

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

    def load_models(self) -> None:
        self.rollouts.check()
        if self.teacher:
            self.teacher.check()
        super().load_models()
        if self.config.router_replay_mode != "disabled":
            self._router_replay = RouterReplay(self.policy.model, lambda: self.metrics)
        resources = TrainerResources(
            self.policy, self.load_model, self._resident, self.pipeline, self.stopwatch, self.folder
        )
        if self.teacher:
            self.teacher.load(resources)
        self.rollouts.load(resources)

    def next_step_batch(self) -> StepBatch:
        assert self._rollout is not None
        step_batch = self._rollout.step(self._steps_taken)
        self._steps_taken += 1
        if self._steps_taken == self.steps_per_rollout:
            self._rollout = None
        return step_batch

    def evaluation_batch(self) -> StepBatch:
        config, prompts = self.config, super().evaluation_batch().samples
        if config.eval_iters > 0:
            # Batch sizes count completions.
            prompts = prompts[: -(-config.eval_iters * config.global_batch_size // config.num_generations_eval)]
        if not prompts:
            return StepBatch()
        self.rollouts.sync(self.step)
        groups = self.rollouts.evaluation_groups(prompts)
        self.record(self.rollouts.take_metrics())
        return self.with_advantages(self.with_logprobs(self._own_share(groups)), groups)

    def prepare_step(self, step_batch: StepBatch) -> StepBatch:
        assert isinstance(step_batch, ReplicaBatch)
        # A dropped episode has kept the rollout's shape so far. Not even a router's loss is to see it.
        step_batch = copy.copy(step_batch)
        step_batch[:] = [[each for each in group if DROPPED not in each.completions[0].values] for group in step_batch]
        values = [each for each in step_batch.all_values if DROPPED not in each]
        length, read = (int(sum(each[name] for each in values)) for name in ("length", "tokens_read"))
        # The base class has counted only this replica's samples.
        self.totals = Totals(len(values), length, read)
        self.kept_tokens = max(1, int(sum(each["length"] for each in values if each["kept"])))
        self.record(completion_metrics(values, self.rollouts.reward_names))
        return step_batch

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
        if (delta := config.off_policy_sequence_mask_delta) is not None:
            losses = torch.where(near_sampler(logprobs, batch.sampled, batch.advantages, sequences, delta), losses, 0)
        return losses, metrics

    def importance_weights(self, batch: RolloutMicroBatch, old: Tensor) -> tuple[Tensor | float, dict[str, Metric]]:
        """Weights that make up for the sampler's log-probs differing from the trainer's, and the diagnostics.

        A stale token always has one: the decoupled objective's, which a correction mode truncates or masks.
        """
        config, mode = self.config, self.config.rollout_importance_sampling_mode
        logged = mode or config.log_rollout_offpolicy_metrics
        if not logged and batch.stale is None:
            return 1.0, {}
        mismatch = Mismatch.of(old, batch.sampled, batch.pack.sequences)
        weights, metrics = (
            mismatch.correction(mode, config.rollout_importance_sampling_threshold) if mode else (1.0, {})
        )
        if batch.stale is not None:
            weights = mismatch.decoupled(batch.stale, weights if mode else None)
        return weights, metrics | mismatch.diagnostics() if logged else {}

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        values = with_failures_per_call(with_effective_sample_size(values))
        return with_reward_stds(values, self.rollouts.reward_names)

    def summary(self) -> dict[str, str]:
        config = self.config
        sampler = f"vLLM ({config.vllm_mode})" if config.use_vllm else "built in"
        rollout = (
            f"{prompts_per_rollout(config)} prompts x {config.num_generations}, "
            f"used for {self.steps_per_rollout} step(s)"
        )
        return super().summary() | {
            **({"Teacher": self.teacher.summary()} if self.teacher else {}),
            "Sampler": sampler,
            "Rollout": rollout,
            **self.rollouts.summary(),
            "Rewards": ", ".join(self.rollouts.reward_names) or "none",
        }

    def take_completions(self) -> list[dict[str, Any]]:
        rows, self._completions = self._completions, []
        return rows

    def state_dict(self) -> dict[str, Any]:
        """Collective. The main rank gets all of an unfinished rollout, so that any layout can resume it."""
        samples = self._rollout.gather(self._rollout.samples, everywhere=False) if self._rollout else []
        rollout = StepBatch([sample] for sample in samples).to_json()
        state = {"rollout": rollout, "rollout_steps": self._steps_taken, "rollout_source": self.rollouts.state_dict()}
        if self._rollout and self._router_replay:
            state["rollout_experts"] = self._router_replay.to_json(self._rollout)
        return super().state_dict() | state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rollouts.load_state_dict(state.get("rollout_source", {}))
        samples, self._steps_taken = StepBatch.from_json(state["rollout"]).samples, state["rollout_steps"]
        stored = state.get("rollout_experts", {}) if self.topology.is_main else {}
        experts = {int(place): decoded(text) for place, text in stored.items()}
        self._rollout = self._distribute(samples, self.config.global_batch_size, experts) if samples else None

    def close(self) -> None:
        self.rollouts.close()
        if self.teacher:
            self.teacher.close()

    def _resident(self) -> list[Learner | ShardedModel]:
        teachers = self.teacher.resident() if self.teacher else ()
        return [*self.learners.values(), *([self.reference] if self.reference else []), *teachers]

    def _is_kept(self, values: Mapping[str, float]) -> bool:
        """Whether the episode with these scalars counts in the loss."""
        return DROPPED not in values and not (self.config.overlong_filter and values["truncated"])

    def _own_share(self, groups: list[Group], step_size: int | None = None) -> ReplicaBatch:
        names, columns = self.rollouts.reward_names, (TEACHER_IDS, *self.teacher.columns) if self.teacher else ()
        whole = StepBatch(
            [training_sample(group, index, names, self.step, columns) for index in range(len(group.episodes))]
            for group in groups
        )
        samples = whole.with_values({"kept": float(self._is_kept(each.values))} for each in whole.completions).samples
        episodes = [each for group in groups for each in group.episodes]
        if self.config.router_replay_mode == "R3":
            require_experts(episodes, self.topology.host)
        return self._distribute(samples, step_size or len(samples), held_indices(episodes))

    def _distribute(self, samples: list[Sample], step_size: int, experts: dict[int, ExpertIndices]) -> ReplicaBatch:
        plan = partial(self.pipeline.distribute, step_size=step_size)
        if not self._router_replay:
            return plan(samples)
        # R2 plans before it has any routing, and a resumed run must come to the same plan.
        by_routing = self.config.router_replay_mode == "R3"
        return self._router_replay.distribute(samples, experts, plan, plans_by_routing=by_routing)

    def _log_completions(self, rollout: ReplicaBatch, groups: list[Group]) -> None:
        if not self.config.log_completions:
            return
        scored = (each.scored("advantage") for each in rollout.completions)
        means = rollout.gather((float(each.mean()) if len(each) else math.nan for each in scored), everywhere=False)
        places = [(group, index) for group in groups for index in range(len(group.episodes))]
        # Only the main rank gets advantages, and so only it decodes.
        self._completions += [
            completion_row(*place, advantage, self.rollouts.reward_names, self.setup.tokenizer)
            for place, advantage in zip(places, means, strict=False)
        ]
