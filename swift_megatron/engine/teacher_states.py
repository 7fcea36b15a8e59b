"""A teacher's final hidden states for one step, kept between its forward-only pass and the student's loss."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.step_batch import Batch
from swift_megatron.engine.scoring import Forward
from swift_megatron.models.spec import ModelSpec
from swift_megatron.ops.divergence import TeacherHead
from swift_megatron.parallel.collectives import gather_rows
from swift_megatron.parallel.topology import Topology

_NUMBER = "teacher_micro_batch"


def numbered(step_batch: Batch, plan: Sequence[Sequence[int]]) -> Batch:
    """Each completion learns which of this rank's micro-batches holds it, and so where its states are."""
    numbers = {index: number for number, indices in enumerate(plan) for index in indices}
    remaining = (
        numbers.get(index, -1) for index, group in enumerate(step_batch) for sample in group for _ in sample.completions
    )
    return step_batch.map_completions(lambda each: replace(each, values={**each.values, _NUMBER: next(remaining)}))


class TeacherStates:
    """Only the last stage holds any. They wait in host memory, and each token's is on one TP and CP rank alone."""

    def __init__(self, student: ModelSpec, topology: Topology) -> None:
        self._student, self._topology = student, topology
        self._head: TeacherHead | None = None
        self._hidden: dict[int, Tensor] = {}

    @property
    def resident(self) -> list[Tensor]:
        """What the student's loss reads on the device, and so must stay there when the teacher is offloaded."""
        return [self._head.weight] if self._head else []

    def keep(self, number: int, teacher: Forward, student_batch: MicroBatch) -> None:
        if len(teacher.batch.weights) != len(student_batch.weights):
            raise ValueError("A teacher must score the same tokens as its student.")
        head, tp = teacher.as_teacher(student_batch), self._topology.tp
        if self._head is None:
            no_tokens = head.hidden.new_empty(0, head.hidden.shape[1])
            self._head = head._replace(hidden=no_tokens, weight=teacher.aligned_head(head, self._student))
        hidden = head.hidden
        if tp.size() > 1:
            hidden = F.pad(hidden, (0, 0, 0, -len(hidden) % tp.size())).tensor_split(tp.size())[tp.rank()].clone()
        # The host never reads them, and the copy back is queued behind this one, so nothing waits.
        self._hidden[number] = hidden.to(torch.device("cpu"), non_blocking=True)

    def of(self, batch: MicroBatch) -> TeacherHead:
        """The teacher's side of `Forward.divergence`. Every TP rank of the last stage calls this."""
        assert self._head is not None
        if not len(batch.slots):
            return self._head
        own = self._hidden[int(batch.completions[0].values[_NUMBER])].to(self._topology.device, non_blocking=True)
        return self._head._replace(hidden=gather_rows(own, self._topology.tp).flatten(0, 1)[: len(batch.slots)])
