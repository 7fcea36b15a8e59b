"""A teacher that runs on the training ranks, in the student's layout."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.engine.offload import HostOffload
from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.source import TrainerResources
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.distillation.teacher import TEACHER, Teacher
from swift_megatron.types import as_teacher_reads


class LocalTeacher(Teacher):
    """`--teacher_model`, or without one the student's present weights."""

    def __init__(self, setup: Setup) -> None:
        self._offloads = setup.config.offload_teacher_model
        self.source = setup.teacher()
        self._host = HostOffload()

    def load(self, trainer: TrainerResources) -> None:
        self._pipeline, self._policy = trainer.pipeline, trainer.policy
        student = trainer.policy.model
        self._model = trainer.load_model(self.source, share_frozen_with=student) if self.source else student
        self._offload()

    @contextlib.contextmanager
    def on_device(self) -> Iterator[ShardedModel]:
        """The model, ready for passes without gradient."""
        if not self.source:
            self._policy.sync_params()
        self._host.restore()
        yield self._model
        self._offload()

    def with_logprobs(self, batch: ReplicaBatch, temperature: float) -> ReplicaBatch:
        with self.on_device() as model:
            scored = self._pipeline.compute_token_values(
                model.chunks, batch.map_samples(as_teacher_reads), TEACHER, lambda each: each.logprobs(temperature)
            )
        return batch.with_token_values(TEACHER, (each.token_values[TEACHER] for each in scored.completions))

    def summary(self) -> str:
        if not self.source:
            return "the student itself, reading teacher_prompt"
        shares = self._policy.model.source.adapter and self.source.folder == self._policy.model.source.folder
        return self.source.name + (" (the student without its adapter)" if shares else "")

    def resident(self) -> Sequence[ShardedModel]:
        return [self._model] if self.source and not self._offloads else []

    def _offload(self) -> None:
        if self._offloads and self.source:
            self._host.offload(_tensors(self._model), (), staying=_tensors(self._policy.model))


def _tensors(model: ShardedModel) -> list[Tensor]:
    return [weight for chunk in model.chunks for weight in chunk.parameters()]
