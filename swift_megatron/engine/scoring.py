"""From a last stage's hidden states to one number for each scored token of the whole pack, on every TP and CP rank."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from megatron.core import tensor_parallel
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.errors import ModelError
from swift_megatron.models.gpt import PackedGPT
from swift_megatron.models.hosted.chunk import HostedChunk
from swift_megatron.models.spec import ModelSpec
from swift_megatron.ops.divergence import (
    Divergence,
    DivergenceLoss,
    TeacherHead,
    TeacherTopK,
    aligned_head,
    weighted_divergence,
)
from swift_megatron.ops.logprobs import EntropyUse, Projection, token_logprobs, weighted_logprob
from swift_megatron.types import Completion


def scored_at_end(completion: Completion) -> Completion:
    """A head reads the position before each scored token, so score one stand-in token behind the last real one."""
    tokens = np.append(completion.tokens, np.int32(0))
    return dataclasses.replace(
        completion, tokens=tokens, weights=np.eye(1, len(tokens), len(tokens) - 1, np.float32)[0]
    )


def vp_stage_of(model: nn.Module) -> int | None:
    """Which of this rank's chunks `model` is, or None without a virtual pipeline."""
    return unwrap_model(model).vp_stage


@dataclass(frozen=True)
class Forward:
    """One chunk's pass over one micro-batch. `hidden` goes to the next stage; the methods are for the last one."""

    chunk: PackedGPT | HostedChunk
    batch: MicroBatch
    hidden: Tensor

    @classmethod
    def run(cls, model: nn.Module, batch: MicroBatch) -> "Forward":
        chunk = unwrap_model(model)
        if not isinstance(chunk, PackedGPT | HostedChunk):
            # Another implementation, such as transformers under `megatron verify`, scores the batch in its own way.
            return model(batch)
        if chunk.post_process and batch.count_flops:
            batch.count_flops(chunk.architecture)
        if batch.images and not (chunk.architecture.vision and chunk.architecture.vision.processor):
            raise ModelError("A row has an image, but the model that is to read it was loaded without its tower.")
        if isinstance(chunk, PackedGPT) and (chunk.choices_for or batch.images):
            choices = chunk.choices_for(batch) if chunk.choices_for else None
            return cls(chunk, batch, model(batch.tokens, batch.attention, batch.routing, choices, batch.images))
        return cls(chunk, batch, model(batch.tokens, batch.attention, batch.routing))

    def logprobs(self, temperature: float = 1.0) -> Tensor:
        """[n] log-prob of each scored token."""
        return self.logprobs_and_entropy(temperature, "none")[0]

    def logprobs_and_entropy(self, temperature: float, entropy: EntropyUse) -> tuple[Tensor, Tensor | None]:
        hidden, weight, projection = self._vocabulary_operands(temperature)
        logprobs, entropies = token_logprobs(hidden, weight, self.batch.targets, projection, entropy)
        return self._whole_pack(logprobs), None if entropies is None else self._whole_pack(entropies)

    def weighted_logprob(self, grad: Tensor) -> Tensor:
        """The weighted sum of the log-probs, for a loss that is linear in it with the known gradient `grad`."""
        hidden, weight, projection = self._vocabulary_operands(1.0)
        weights = self.batch.weights[self.batch.slots]
        return self._sum_over_cp(weighted_logprob(hidden, weight, self.batch.targets, weights, projection, grad))

    def divergence(
        self, teacher: TeacherHead | TeacherTopK, settings: Divergence, grad: Tensor, weights: Tensor | None = None
    ) -> DivergenceLoss:
        """The divergence from a teacher, for a loss that is linear in its `total` with the known gradient `grad`.

        Args:
            teacher: From `TeacherStates.of`, or the top k of all n scored tokens.
            weights: [n] in place of the pack's.
        """
        hidden, weight, projection = self._vocabulary_operands(1.0)
        slots = self.batch.slots
        if isinstance(teacher, TeacherTopK):
            teacher = TeacherTopK(teacher.ids[slots], teacher.logprobs[slots])
        weights = (self.batch.weights if weights is None else weights)[slots]
        total, divergences, cross_entropies = weighted_divergence(
            hidden, weight, projection, teacher, settings, self.batch.targets, weights, grad
        )
        return DivergenceLoss(
            self._sum_over_cp(total),
            self._whole_pack(divergences),
            None if cross_entropies is None else self._whole_pack(cross_entropies),
        )

    def as_teacher(self, student_batch: MicroBatch) -> TeacherHead:
        """This model's head and its inputs, for the tokens that this CP rank scores in `student_batch`."""
        hidden, weight, projection = self._vocabulary_operands(1.0)
        if student_batch is not self.batch:
            # Behind another prompt, the same token may be another CP rank's.
            hidden = self._whole_pack(hidden)[student_batch.slots]
        return TeacherHead(hidden, weight.detach(), projection.vocab_size, projection.softcap)

    def aligned_head(self, teacher: TeacherHead, student: ModelSpec) -> Tensor:
        """The rows of this teacher's head for the ids in the student's shard."""
        group = self.chunk.pg_collection.tp
        return aligned_head(teacher.weight, teacher.vocab_size, student.padded_vocab(group.size()), group)

    def values(self) -> Tensor:
        """[n] a scalar head's output, or a classifier's first, at the position before each scored token."""
        hidden, weight = self.chunk.head_operands(self._scored_hidden(sharded_head=False))
        return self._whole_pack((hidden.float() * weight[:1].float()).sum(-1))

    def label_logits(self) -> Tensor:
        """[n, labels] a classifier's outputs at those positions. They are few, and autocast leaves float64 alone."""
        hidden, weight = self.chunk.head_operands(self._scored_hidden(sharded_head=False))
        return self._whole_pack(hidden.double() @ weight.double().T)

    def _vocabulary_operands(self, temperature: float) -> tuple[Tensor, Tensor, Projection]:
        hidden, weight = self.chunk.head_operands(self._scored_hidden(sharded_head=True))
        spec, group = self.chunk.architecture, self.chunk.pg_collection.tp
        return hidden, weight, Projection(spec.vocab_size, group, temperature, softcap=spec.logit_softcap)

    def _scored_hidden(self, sharded_head: bool) -> Tensor:
        """Behind a sharded head each rank has a part of the gradient, which backward must sum over TP."""
        group, hidden = self.chunk.pg_collection.tp, self.hidden
        if self.chunk.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, sharded_head, group=group)
            return hidden[:, 0].index_select(0, self.batch.sources)
        hidden = hidden[:, 0].index_select(0, self.batch.sources)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=group) if sharded_head else hidden

    def _whole_pack(self, own: Tensor) -> Tensor:
        if self.chunk.pg_collection.cp.size() == 1:
            return own
        whole = own.new_zeros(len(self.batch.weights), *own.shape[1:])
        return self._sum_over_cp(whole.index_copy(0, self.batch.slots, own))

    def _sum_over_cp(self, own: Tensor) -> Tensor:
        # The backward pass is the identity: all CP ranks compute one loss, and each keeps its own tokens' gradient.
        return tensor_parallel.reduce_from_tensor_model_parallel_region(own, group=self.chunk.pg_collection.cp)
