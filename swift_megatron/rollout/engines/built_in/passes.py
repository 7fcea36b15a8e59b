"""The two forward passes of sampling, on this rank's chunks. Neither makes the host wait for the device."""

import contextlib
import functools
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from swift_megatron.cpu.matmul import linear
from swift_megatron.models.layers.expert_choices import RecordedChoices
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.vision.placed import PlacedImages
from swift_megatron.ops.attention import AttentionContext
from swift_megatron.ops.logprobs import soft_capped
from swift_megatron.parallel.collectives import gather_rows
from swift_megatron.rollout.engines.built_in.attention import DecodeAttention, PrefillAttention
from swift_megatron.rollout.engines.built_in.cache import Cache
from swift_megatron.rollout.engines.built_in.graphs import Graph
from swift_megatron.rollout.engines.built_in.images import placed_images
from swift_megatron.rollout.engines.built_in.moe_dispatch import static_dispatch
from swift_megatron.rollout.engines.built_in.sampling import sample
from swift_megatron.rollout.engines.built_in.scheduler import Prefill
from swift_megatron.rollout.engines.built_in.state import DecodeState, hidden_buffer, token_history
from swift_megatron.rollout.engines.built_in.state_cache import PrefillRecurrence
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.utils.buckets import round_up
from swift_megatron.utils.transfer import to_device


@dataclass(eq=False)
class PrefillPass:
    """Stores prompts and samples their completions' first tokens.

    Attributes:
        most_tokens: The prompt tokens of the largest prefill that any rank of the expert group runs beside this one.
        next_tokens: The rows of the decode state that take the first tokens, if a decode step follows.
        samples: On the last stage, [2, completions] once the pass has run.
        experts: For router replay, the indices of each of this rank's chunks that has routers.
    """

    model: ShardedModel
    prompts: Cache
    prefill: Prefill
    params: SamplingParams
    most_tokens: int
    next_tokens: Tensor | None
    samples: Tensor | None = None
    experts: list[Tensor] = field(default_factory=list)

    @functools.cached_property
    def images(self) -> PlacedImages | None:
        return placed_images(self.model.architecture, self.prefill.prompts, self._padding)

    def incoming(self) -> Tensor | None:
        return hidden_buffer(self.model, self._padded(sum(self.prefill.lengths)))

    def forward(self, vp_stage: int, received: Tensor | None) -> Tensor:
        prefill, device = self.prefill, self.model.topology.device
        if self.images and (tower := self.model.chunks[vp_stage].visual):
            tower.prefetch(self.images.images, over_cp=False)
        computed = (prompt.tokens[prompt.start :] for prompt in prefill.prompts)
        tokens = np.concatenate([*computed, np.zeros(self._padding, np.int64)])
        attention = self._attention(self._padding, in_image=tokens < 0)
        most_tokens = self._padded(self.most_tokens)
        choices = _recorder(self.params)
        hidden = _run_chunk(
            self.model, vp_stage, to_device(tokens, device), attention, received, most_tokens, choices, self.images
        )
        if choices and choices.layers:
            self.experts.append(choices.stacked())
        if self.model.chunks[vp_stage].post_process and prefill.completions:
            self.samples = self._sample(all_tokens(self.model, hidden))
            if self.next_tokens is not None:
                self.next_tokens.copy_(self.samples[0, : len(prefill.rows)])
        return hidden

    @property
    def _padding(self) -> int:
        real = sum(self.prefill.lengths)
        return self._padded(real) - real

    def _attention(self, padding: int, in_image: NDArray[np.bool_]) -> AttentionContext:
        prefill, slots, device = self.prefill, list(self.prefill.slots.values()), self.model.topology.device
        attention = PrefillAttention(self.prompts.kv, slots, prefill.lengths, padding, device, in_image)
        attention.recurrence = PrefillRecurrence(
            self.prompts.states, min(slots, default=0), len(slots), attention.layout.pack
        )
        return attention

    def _readers(self) -> list[int]:
        """How many of the completions follow each prompt."""
        return [len(share.members) for share in self.prefill.slots]

    def _sample(self, hidden: Tensor) -> Tensor:
        completions, lengths, device = self.prefill.completions, self.prefill.lengths, hidden.device
        last_tokens = np.repeat(np.cumsum(lengths) - 1, self._readers())
        uniforms = to_device(np.array([completion.uniforms[0] for completion in completions]), device)
        history = None
        if self.params.repetition_penalty != 1:
            longest = max(len(completion.text()) for completion in completions)
            history = to_device(token_history(completions, len(completions), longest, spare=0), device)
        return sample_from_hidden(
            self.model, hidden.index_select(0, to_device(last_tokens, device)), uniforms, history, self.params
        )

    def _padded(self, tokens: int) -> int:
        return round_up(max(1, tokens), self.model.topology.layout.forward_multiple)


@dataclass(eq=False)
class DecodePass:
    """One more token for every row of `state`, each time that it runs.

    Attributes:
        graphs: One for each of this rank's chunks, once captured.
        starts: The rows that take their prompts' recurrent states before the round's first step, after its prefills.
    """

    model: ShardedModel
    prompts: Cache
    completions: Cache
    state: DecodeState
    params: SamplingParams
    graphs: list[Graph] = field(default_factory=list)
    starts: list[tuple[slice, int]] = field(default_factory=list)

    @property
    def next_tokens(self) -> Tensor | None:
        # After a round of one step the host tells every stage the tokens.
        return self.state.tokens if len(self.state.samples) > 1 else None

    def incoming(self) -> Tensor | None:
        return self.state.received

    def forward(self, vp_stage: int, received: Tensor | None) -> Tensor:
        if self.starts:
            self.completions.states.copy_from(self.prompts.states, self.starts)
            self.starts = []
        return self.graphs[vp_stage].replay() if self.graphs else self.run_eagerly(vp_stage)

    def run_eagerly(self, vp_stage: int) -> Tensor:
        model, state, chunk = self.model, self.state, self.model.chunks[vp_stage]
        # Inference mode spares a CPU some dispatch. Other passes keep buffers, which training could then not use.
        is_lean = state.tokens.is_cpu and model.topology.layout.tp == 1 and not model.architecture.experts
        with torch.inference_mode() if is_lean else contextlib.nullcontext():
            attention = DecodeAttention(self.prompts.kv, self.completions.kv, state)
            attention.recurrence = self.completions.states
            received = None if chunk.pre_process else state.received
            choices = _recorder(self.params)
            hidden = _run_chunk(model, vp_stage, state.tokens, attention, received, state.shape.rows, choices)
        if choices and choices.layers:
            state.record_experts(vp_stage, choices.stacked())
        if chunk.post_process:
            state.record(
                sample_from_hidden(model, all_tokens(model, hidden), state.uniforms(), state.history(), self.params)
            )
        if chunk is model.chunks[-1]:
            state.advance()
        return hidden


def _recorder(params: SamplingParams) -> RecordedChoices | None:
    return RecordedChoices.of(params.routing.dtype) if params.routing else None


def _run_chunk(
    model: ShardedModel,
    vp_stage: int,
    tokens: Tensor,
    attention: AttentionContext,
    received: Tensor | None,
    most_tokens: int,
    choices: RecordedChoices | None,
    images: PlacedImages | None = None,
) -> Tensor:
    chunk, layout = model.chunks[vp_stage], model.topology.layout
    dispatch: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if tokens.is_cuda and model.architecture.experts:
        per_rank = most_tokens // layout.tp if layout.sequence_parallel else most_tokens
        dispatch = static_dispatch(chunk, tokens.device, per_rank, decoding=isinstance(attention, DecodeAttention))
    chunk.set_input_tensor(received)
    with dispatch:
        hidden = (
            chunk(tokens, attention, choices=choices, images=images) if choices or images else chunk(tokens, attention)
        )
    chunk.set_input_tensor(None)
    return hidden


def all_tokens(model: ShardedModel, hidden: Tensor) -> Tensor:
    """[t, hidden] from this rank's [t or t / tp, 1, hidden]."""
    topology = model.topology
    return gather_rows(hidden, topology.tp).flatten(0, 2) if topology.layout.sequence_parallel else hidden[:, 0]


def sample_from_hidden(
    model: ShardedModel, hidden: Tensor, uniforms: Tensor, history: Tensor | None, params: SamplingParams
) -> Tensor:
    group = model.topology.tp
    logits = gather_rows(linear(*model.chunks[-1].head_operands(hidden)), group).transpose(0, 1).flatten(1)
    logits = soft_capped(logits[:, : model.architecture.vocab_size], model.architecture.logit_softcap)
    samples = sample(logits, uniforms, history, params)
    if group.size() > 1:
        # A GPU's sums need not round alike on every rank.
        dist.broadcast(samples, group=group, group_src=0)
    return samples
