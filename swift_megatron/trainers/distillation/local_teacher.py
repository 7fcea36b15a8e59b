"""A teacher that runs on the training ranks, in the student's layout."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor, nn

from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.engine.offload import HostOffload
from swift_megatron.engine.pipeline import Pipeline
from swift_megatron.engine.teacher_states import TeacherStates
from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.create import built_in_sampler
from swift_megatron.rollout.engines.interface import Policy, Request, Sampler, SamplingParams
from swift_megatron.rollout.source import TrainerResources
from swift_megatron.tasks.setup import Setup, teacher_layout
from swift_megatron.trainers.distillation.teacher import TEACHER, Teacher
from swift_megatron.types import TEACHER_IDS, CompletionOutput, as_teacher_reads


class LocalTeacher(Teacher):
    """`--teacher_model`, or without one the student's present weights."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._offloads = setup, setup.config.offload_teacher_model
        self.source = setup.teacher()
        self._host = HostOffload()
        self._sampler: Sampler | None = None

    def load(self, trainer: TrainerResources) -> None:
        setup, student = self._setup, trainer.policy.model
        model = None
        if self.source:
            layout = teacher_layout(self.source, setup.source, setup.layout)
            topology = dataclasses.replace(student.topology, layout=layout)
            model = ShardedModel(
                self.source, setup.config, topology, setup.dtype, trainable=False, share_frozen_with=student
            )
        self.attach(trainer.pipeline, trainer.policy, model)

    def attach(self, pipeline: Pipeline, policy: Policy, model: ShardedModel | None) -> None:
        """All of `load` but the model, for a caller that brings its own."""
        self._pipeline, self._policy, self._model = pipeline, policy, model
        self._offload()

    def with_logprobs(self, batch: ReplicaBatch, temperature: float) -> ReplicaBatch:
        scored = self._pipeline.compute_token_values(
            self._ready_chunks(), batch.map_samples(as_teacher_reads), TEACHER, lambda each: each.logprobs(temperature)
        )
        self._offload()
        return batch.with_token_values(TEACHER, (each.token_values[TEACHER] for each in scored.completions))

    def compute_states(self, batch: ReplicaBatch) -> tuple[ReplicaBatch, TeacherStates]:
        """Its final hidden states, from which the student's loss takes the logits a chunk at a time."""
        # Every rank of a replica has the same samples, and so decides alike.
        reworded = any(TEACHER_IDS in each.columns for each in batch.samples)
        batch, states = self._pipeline.compute_teacher_states(
            self._ready_chunks(), batch, self._setup.source.architecture, as_teacher_reads if reworded else None
        )
        self._offload(staying=states.resident)
        return batch, states

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        """Its own answers, from the built-in sampler."""
        assert self._model is not None
        self._ready_chunks()
        self._sampler = self._sampler or built_in_sampler(self._model, self._setup.config)
        groups = self._sampler.generate(requests, params)
        if self._offloads:
            # A CUDA graph would go on reading the weights' old addresses.
            self.close()
        self._offload()
        return groups

    def summary(self) -> str:
        student = self._setup.source
        if not self.source:
            return "the student itself, reading teacher_prompt"
        is_base = student.adapter and self.source.folder == student.folder
        return self.source.name + (" (the student without its adapter)" if is_base else "")

    def resident(self) -> Sequence[ShardedModel]:
        return [self._model] if self._model and not self._offloads else []

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()
        self._sampler = None

    def _ready_chunks(self) -> Sequence[nn.Module]:
        if self._model:
            self._host.restore()
            return self._model.chunks
        self._policy.sync_params()
        return self._policy.chunks

    def _offload(self, staying: Sequence[Tensor] = ()) -> None:
        """Under LoRA the student may use the same weights, which then stay."""
        if self._offloads and self._model:
            self._host.offload(_weights(self._model.chunks), (), [*staying, *_weights(self._policy.chunks)])


def _weights(chunks: Sequence[nn.Module]) -> list[Tensor]:
    return [weight for chunk in chunks for weight in chunk.parameters()]
