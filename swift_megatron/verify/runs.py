"""The three runs. The first is recorded; the others take each step from its weights and compare as they go.

Were each run to keep its own weights, Adam would turn the rounding of a gradient near zero into a full-size update,
and correct runs would drift apart.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.gradients import full_gradients
from swift_megatron.engine.scoring import Forward
from swift_megatron.models.source import ModelSource
from swift_megatron.models.weights.full_tensors import FullTensorGather
from swift_megatron.parallel.collectives import gather_objects, reduce_metrics
from swift_megatron.parallel.topology import Topology
from swift_megatron.rollout.metrics import OFF_POLICY
from swift_megatron.rollout.multi_turn import MultiTurnSource
from swift_megatron.rollout.source import ReplayedSource
from swift_megatron.trainers.distillation.local_teacher import LocalTeacher
from swift_megatron.utils.metrics import MetricWindow, resolve
from swift_megatron.verify.differences import (
    Difference,
    Tolerance,
    gradient_errors,
    norm,
    relative,
    update_errors,
)
from swift_megatron.verify.episodes import Prolonging, sampler_errors, turn_logprobs
from swift_megatron.verify.plain_engine import PlainLearner, PlainPipeline
from swift_megatron.verify.plain_model import PlainModel
from swift_megatron.verify.recording import Kind, Recording, RecordingSource
from swift_megatron.verify.trial import TrialSetup


class VerificationRun:
    """Runs the task's own trainer, and calls `observe` whenever a model's gradients are complete."""

    def __init__(self, setup: TrialSetup, recording: Recording) -> None:
        self.config, self.recording = setup.config, recording
        self.trainer: Any = setup.config.task_spec.trainer_class()(setup)
        self.trainer.gradient_hook = self._observing

    def load(self, topology: Topology) -> None:
        self.trainer.load(topology, self.recording.folder)

    def run(self, topology: Topology) -> None:
        trainer = self.trainer
        self.load(topology)
        while trainer.step < trainer.total_steps:
            self.begin_step(trainer.step)
            update = trainer.train_step()
            line = resolve(reduce_metrics(trainer.metrics.state(), topology.host))
            trainer.metrics = MetricWindow()
            self.end_step(
                trainer.step - 1, line | ({} if update.grad_norm is None else {"grad_norm": update.grad_norm})
            )

    def begin_step(self, step: int) -> None:
        """Before anything of the step has run."""

    def before_backward(self, step: int, role: str, step_batch: StepBatch) -> None:
        """The last chance for a forward pass."""

    def observe(self, step: int, role: str, step_batch: StepBatch, scores: Tensor) -> None:
        """Between backward and the update. `scores` has the log-prob, or the value, of each scored token."""

    def end_step(self, step: int, line: dict[str, float]) -> None:
        """After the update."""

    @contextlib.contextmanager
    def _observing(self, learner: Any, step_batch: StepBatch) -> Iterator[None]:
        role = next(role for role, each in self.trainer.learners.items() if each is learner)
        score = Forward.values if learner.model.architecture.head == "scalar" else lambda each: each.logprobs()
        scored = self.trainer.pipeline.compute_token_values(learner.chunks, step_batch, "score", score)
        scores = np.concatenate(scored.gather(each.scored("score") for each in scored.completions))
        self.before_backward(self.trainer.step, role, step_batch)
        # Scoring comes first: Megatron would take a forward after backward for the next step's gather of weights.
        yield
        self.observe(self.trainer.step, role, step_batch, torch.from_numpy(scores))


class RequestedLayout(VerificationRun):
    def __init__(self, setup: TrialSetup, recording: Recording) -> None:
        super().__init__(setup, recording)
        if self.config.task_spec.online:
            if isinstance(source := self.trainer.rollouts, MultiTurnSource):
                source.runner.player = Prolonging(source.runner.player)
            in_groups = "critic" not in self.config.roles
            self.trainer.rollouts = RecordingSource(
                self.trainer.rollouts,
                recording,
                compared_in_groups=in_groups,
                needs_rewards="teacher" not in self.config.roles,
            )

    def sources(self) -> dict[str, ModelSource]:
        return {role: learner.model.source for role, learner in self.trainer.learners.items()}

    def before_backward(self, step: int, role: str, step_batch: StepBatch) -> None:
        if self.config.task_spec.online and role == "policy" and step % self.trainer.steps_per_rollout == 0:
            if any(OFF_POLICY in each for each in getattr(step_batch, "all_values", ())):
                return
            chunks, temperature = self.trainer.policy.chunks, self.config.temperature
            scored = self.trainer.pipeline.compute_token_values(
                chunks, step_batch, "score", lambda each: each.logprobs(temperature)
            )
            self.recording.sampler_errors[step] = sampler_errors(scored.gather(map(turn_logprobs, scored.completions)))

    def observe(self, step: int, role: str, step_batch: StepBatch, scores: Tensor) -> None:
        learner = self.trainer.learners[role]
        self.recording.scores[step, role] = scores
        rounds = zip(*gather_objects(self.trainer.pipeline.plan(step_batch)), strict=True)
        self.recording.plans[step] = [sorted(set().union(*batches)) for batches in rounds if any(batches)]
        weights = FullTensorGather(learner.model.trainable_shards, learner.model.topology)
        infos = weights.describe()
        self._write("weights", step, role, infos, weights.stream())
        infos = [(name, torch.float32, shape) for name, _, shape in infos]
        self._write("gradients", step, role, infos, full_gradients(learner))

    def end_step(self, step: int, line: dict[str, float]) -> None:
        self.recording.lines.append(line)

    def _write(self, kind: Kind, step: int, role: str, infos: Any, tensors: Iterator[tuple[str, Tensor]]) -> None:
        if self.trainer.topology.is_main:
            self.recording.write(kind, step, role, infos, tensors)
        for _ in tensors:
            pass


class Replay(VerificationRun):
    """A run that loads no sampler or reward model, and keeps its differences from the recording."""

    name: str

    def __init__(self, setup: TrialSetup, recording: Recording, tolerance: Tolerance) -> None:
        super().__init__(setup, recording)
        self.tolerance = tolerance
        self.differences: list[Difference] = []
        if self.config.task_spec.online:
            self.trainer.rollouts = ReplayedSource(self.trainer.rollouts.reward_names, recording.rollouts)

    def gradients(self, role: str) -> Iterator[tuple[str, Tensor]]:
        raise NotImplementedError

    def begin_step(self, step: int) -> None:
        if self.config.task_spec.base_task == "kto" and self.trainer.inline_reference:
            # The rows that run together share a baseline.
            self.trainer.pipeline.fixed_plan = self.recording.plans[step]

    def observe(self, step: int, role: str, step_batch: StepBatch, scores: Tensor) -> None:
        tolerance, scalar = self.tolerance, self.trainer.learners[role].model.architecture.head == "scalar"
        error = relative(norm(self.recording.scores[step, role] - scores), norm(scores))
        self.add(step, _of(role, "values" if scalar else "log-probs"), {"": error}, tolerance.values)
        if self.trainer.setup.dtype == torch.float16 and "grad_norm" not in self.recording.lines[step]:
            self.recording.note(f"Step {step + 1} overflowed in float16, so its gradients were not compared.")
            return
        errors = gradient_errors(self.recording.read("gradients", step, role), self.gradients(role), tolerance.floor)
        self.add(step, _of(role, "gradients"), errors, tolerance.gradients)

    def end_step(self, step: int, line: dict[str, float]) -> None:
        recorded = self.recording.lines[step]
        for key in [key for key in ("value_loss", "loss") if key in line]:
            # A policy-gradient loss is near zero by design.
            error = abs(recorded[key] - line[key]) / max(abs(line[key]), 1.0)
            self.add(step, key, {"": error}, self.tolerance.values)
        for name in [key for key in ("critic/grad_norm", "grad_norm") if key in line and key in recorded]:
            self.add(step, name, {"": relative(abs(recorded[name] - line[name]), line[name])}, self.tolerance.gradients)

    def add(self, step: int, quantity: str, errors: dict[str, float], limit: float) -> None:
        self.differences.append(Difference(step + 1, quantity, self.name, errors, limit))


class OneRank(Replay):
    """Its optimizer takes the recorded gradients, so its weights must follow the recorded ones: a test of updates."""

    name = "one rank"

    def __init__(self, setup: TrialSetup, recording: Recording, tolerance: Tolerance) -> None:
        super().__init__(setup.on_one_rank(), recording, tolerance)

    def gradients(self, role: str) -> Iterator[tuple[str, Tensor]]:
        return full_gradients(self.trainer.learners[role])

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        for role, learner in self.trainer.learners.items() if step else ():
            own = FullTensorGather(learner.model.trainable_shards, learner.model.topology).stream()
            before, after = (self.recording.read("weights", at, role) for at in (step - 1, step))
            self.add(step - 1, _of(role, "update"), update_errors(before, after, own), self.tolerance.gradients)

    def observe(self, step: int, role: str, step_batch: StepBatch, scores: Tensor) -> None:
        super().observe(step, role, step_batch, scores)
        learner, recorded = self.trainer.learners[role], self.recording.read("gradients", step, role)
        for shard in learner.model.trainable_shards:
            gradient = vars(shard.parameter)["main_grad"][shard.rows]
            gradient.copy_(recorded.read(shard.name, shard.block)).mul_(learner.loss_scale)


class Transformers(Replay):
    name = "transformers"

    def __init__(
        self, setup: TrialSetup, recording: Recording, tolerance: Tolerance, sources: dict[str, ModelSource]
    ) -> None:
        """`sources` has the trained models, by role."""
        super().__init__(setup.on_one_rank(micro_batch_size=1, max_tokens_per_microbatch=None), recording, tolerance)
        self._sources = sources

    def gradients(self, role: str) -> Iterator[tuple[str, Tensor]]:
        return self.trainer.learners[role].gradients()

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        for role, learner in self.trainer.learners.items() if step else ():
            learner.follow(self.recording.read("weights", step, role))

    def load(self, topology: Topology) -> None:
        trainer = self.trainer
        trainer.attach(PlainPipeline(self.config, topology), self.recording.folder)

        def plain(source: ModelSource) -> PlainModel:
            return PlainModel(source, self.config, trainer.setup.dtype, topology.device)

        trainer.learners = {
            role: PlainLearner(plain(source), self.recording.read("weights", 0, role))
            for role, source in self._sources.items()
        }
        if reference := getattr(trainer, "reference_source", None):
            trainer.reference = SimpleNamespace(chunks=[plain(reference)])
        if isinstance(teacher := getattr(trainer, "teacher", None), LocalTeacher):
            model: Any = teacher.source and SimpleNamespace(chunks=[plain(teacher.source)])
            teacher.attach(trainer.pipeline, trainer.policy, model)


def _of(role: str, quantity: str) -> str:
    return quantity if role == "policy" else f"{role}/{quantity}"
