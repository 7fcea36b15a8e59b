"""The loop of the trainers that sample their own data: GRPO, PPO and GKD."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from swift_megatron.algorithms.rollout_correction import with_effective_sample_size
from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.learner import Learner, Update
from swift_megatron.engine.router_replay import RouterReplay, decoded
from swift_megatron.errors import CheckpointError
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.source import ModelSource
from swift_megatron.rollout.asynchronous.multi_turn import AsynchronousMultiTurnSource
from swift_megatron.rollout.asynchronous.source import AsynchronousSource
from swift_megatron.rollout.completion_rows import completion_rows
from swift_megatron.rollout.episodes import Group, training_sample
from swift_megatron.rollout.evaluation import pass_metrics
from swift_megatron.rollout.metrics import (
    DROPPED,
    OFF_POLICY,
    completion_metrics,
    with_failures_per_call,
    with_reward_stds,
)
from swift_megatron.rollout.multi_turn import MultiTurnSource
from swift_megatron.rollout.routed_experts import held_indices, require_experts
from swift_megatron.rollout.source import RolloutSource
from swift_megatron.rollout.stored_images import images_from_json, images_to_json
from swift_megatron.rollout.synchronous import SynchronousSource
from swift_megatron.tasks.setup import Setup
from swift_megatron.tasks.steps import prompts_per_rollout
from swift_megatron.trainers.base import Totals
from swift_megatron.trainers.distillation.create import create_teacher
from swift_megatron.trainers.distillation.teacher import Teacher
from swift_megatron.trainers.generation import GenerationEvaluator
from swift_megatron.trainers.rlhf import MegatronRLHFTrainer
from swift_megatron.types import TEACHER_IDS, ExpertIndices, Sample, as_bare_prompt
from swift_megatron.utils.metrics import MetricWindow


class MegatronRolloutTrainer(MegatronRLHFTrainer):
    """Each episode is a sample; neighbours with one prompt share it when they meet in a micro-batch.

    Attributes:
        rollouts: The source of episodes. Another may take its place before `load`.
        teacher: If the run has one.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.teacher: Teacher | None = create_teacher(setup)
        self.teacher_source = self.teacher.source if self.teacher else None
        self.rollouts = self.create_source()
        if self.config.generates_beside_loss and setup.data.val:
            self.generation = GenerationEvaluator(setup, self.rollouts, list(map(as_bare_prompt, setup.data.val)))
        # Whether the sampler's log-probs are at another temperature than the trainer's.
        self._other_temperature = False
        self.steps_per_rollout = self.config.steps_per_rollout
        self._rollout: ReplicaBatch | None = None
        self._steps_taken = 0
        self._held_out: dict[int, Group] = {}
        self._router_replay: RouterReplay | None = None
        self._completions: list[dict[str, Any]] = []

    def create_source(self) -> RolloutSource:
        source: type[SynchronousSource] = MultiTurnSource if self.config.plays_episodes else SynchronousSource
        if self.config.async_generate:
            source = AsynchronousMultiTurnSource if self.config.plays_episodes else AsynchronousSource
        return source(self.setup, self.stream, self.total_steps)

    def train_step(self) -> Update:
        """One turn of the RL loop. A rollout feeds `steps_per_rollout` updates."""
        if self._rollout is None:
            # A reward function may use torch's generator too.
            self.topology.seed_step(self.config.seed, self.step)
            self.rollouts.sync(self.step)  # Give the sampler the weights of the last update.
            groups = self.rollouts.next_groups()  # Collect episodes with their rewards.
            self.compare_streams()
            self.record(self.rollouts.take_metrics())
            self._rollout = self.score_rollout(self._own_share(groups, self.config.global_batch_size), groups)
            self._steps_taken = 0
            self._log_completions(self._rollout, groups)
            del groups  # From here on, a rank holds only what it trains on.
        return super().train_step()  # Update, on `next_step_batch`.

    def score_rollout(self, rollout: ReplicaBatch, groups: list[Group]) -> ReplicaBatch:
        """Attach what stays fixed while the rollout is used, such as advantages."""
        return rollout

    def token_readers(self) -> list[ModelSource | None]:
        """The models that read the episodes' ids as they are."""
        return [self.setup.source, self.reference_source, self.teacher_source]

    def load_models(self) -> None:
        if blind := next((each for each in self.token_readers() if each and not each.architecture.vision), None):
            self.rollouts.refuse_images(blind.name)
        self.rollouts.check()
        if self.teacher:
            self.teacher.check()
        super().load_models()
        if self.config.router_replay_mode != "disabled":
            self._router_replay = RouterReplay(self.policy.model, lambda: self.metrics)
        resources = self.resources()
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

    def evaluate(self) -> MetricWindow:
        self._other_temperature = self.config.eval_temperature != self.config.temperature
        try:
            return super().evaluate()
        finally:
            self._other_temperature = False

    def eval_reward_names(self) -> list[str]:
        samples = self.generation or not self.config.task_spec.distils or self.config.lmbda == 1
        return self.rollouts.reward_names if samples else []

    @contextmanager
    def sampling_once(self) -> Iterator[None]:
        if (samples := self.setup.data.val) and self.validation.datasets:
            rows = self.validation.rows
            self._held_out = dict(zip(rows, self._sample_evaluation([samples[row] for row in rows]), strict=True))
        try:
            yield
        finally:
            self._held_out = {}

    def evaluation_batch(self) -> StepBatch:
        if not (prompts := super().evaluation_batch().samples):
            return StepBatch()
        groups = [self._held_out[each.row] for each in prompts] if self._held_out else self._sample_evaluation(prompts)
        self.record(pass_metrics(groups))
        return self.score_rollout(self._own_share(groups), groups)

    def _sample_evaluation(self, prompts: list[Sample]) -> list[Group]:
        """Called once in an evaluation, with the rows of every dataset."""
        self.rollouts.sync(self.step)
        groups = self.rollouts.evaluation_groups(prompts)
        self.record(self.rollouts.take_metrics())
        if groups[0].episodes[0].author == "policy":
            self._keep_eval_completions(groups, self.rollouts.reward_names)
        return groups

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
        self.record(completion_metrics([each for each in values if OFF_POLICY not in each], self.rollouts.reward_names))
        return step_batch

    def custom_log(self, values: dict[str, float]) -> dict[str, float]:
        values = with_failures_per_call(with_effective_sample_size(values))
        return with_reward_stds(values, self.rollouts.reward_names)

    def summary(self) -> dict[str, str]:
        config = self.config
        sampler = f"vLLM ({config.vllm_mode})" if config.use_vllm else "built in"
        rollout = (
            f"{prompts_per_rollout(config)} prompts x {config.num_generations}, "
            f"used for {self.steps_per_rollout} step(s); {-(-self.total_steps // self.steps_per_rollout)} in all"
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
        if any(each.columns for each in samples):
            state["rollout_columns"] = [dict(each.columns) for each in samples]
        if any(each.images for each in samples):
            state["rollout_images"] = images_to_json([each.images for each in samples])
            state["rollout_image_limits"] = self._image_limits()
        if self._rollout and self._router_replay:
            state["rollout_experts"] = self._router_replay.to_json(self._rollout)
        return super().state_dict() | state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rollouts.load_state_dict(state.get("rollout_source", {}))
        samples, self._steps_taken = StepBatch.from_json(state["rollout"]).samples, state["rollout_steps"]
        if columns := state.get("rollout_columns"):
            samples = [replace(each, columns=own) for each, own in zip(samples, columns, strict=True)]
        if images := state.get("rollout_images"):
            if state["rollout_image_limits"] != self._image_limits():
                raise CheckpointError(
                    "The checkpoint's unfinished rollout has images at another size than this run would give them. "
                    "Resume with the --max_pixels and the environment variables that it was saved with."
                )
            samples = [replace(each, images=own) for each, own in zip(samples, images_from_json(images), strict=True)]
        stored = state.get("rollout_experts", {}) if self.topology.is_main else {}
        experts = {int(place): decoded(text) for place, text in stored.items()}
        self._rollout = self._distribute(samples, self.config.global_batch_size, experts) if samples else None

    def close(self) -> None:
        self.rollouts.close()
        if self.teacher:
            self.teacher.close()

    def _image_limits(self) -> dict[str, Any] | None:
        vision = self.setup.source.architecture.vision
        return vision.processor.changed_settings if vision and vision.processor else None

    def _resident(self) -> list[Learner | ShardedModel]:
        teachers = self.teacher.resident() if self.teacher else ()
        return [*super()._resident(), *teachers]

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
        if not self.config.log_completions or groups[0].episodes[0].author == "dataset":
            return
        scored = (
            each.scored("advantage") if "advantage" in each.token_values else np.zeros(0)
            for each in rollout.completions
        )
        means = rollout.gather((float(each.mean()) if len(each) else math.nan for each in scored), everywhere=False)
        # Only the main rank gets advantages, and so only it decodes.
        self._completions += completion_rows(groups, means, self.rollouts.reward_names, self.setup.tokenizer)
