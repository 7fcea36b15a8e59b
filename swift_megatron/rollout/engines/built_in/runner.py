"""Turns a decode batch's rounds into passes over a cache, which on a GPU may serve many rollouts."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from swift_megatron.models.model import ShardedModel
from swift_megatron.models.routed_layers import RoutedLayers
from swift_megatron.rollout.engines.built_in.cache import Cache
from swift_megatron.rollout.engines.built_in.graphs import GraphPool
from swift_megatron.rollout.engines.built_in.images import rope_shift
from swift_megatron.rollout.engines.built_in.passes import DecodePass, PrefillPass
from swift_megatron.rollout.engines.built_in.pipeline import Pass
from swift_megatron.rollout.engines.built_in.routing import read_indices
from swift_megatron.rollout.engines.built_in.scheduler import DecodeBatch, Move, Prefill, Round, RoundSize
from swift_megatron.rollout.engines.built_in.shapes import DecodeShape, buckets, smallest_bucket
from swift_megatron.rollout.engines.built_in.state import DecodeState
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.types import ExpertIndices


class Workspace:
    """The caches of one decode batch, and the graphs that point into them."""

    def __init__(self, model: ShardedModel, capacity: DecodeShape, max_steps: int, pool: GraphPool | None) -> None:
        self.model, self.capacity, self.max_steps, self.pool = model, capacity, max_steps, pool
        self.prompts = Cache(model, capacity.prompts, capacity.prompt_length)
        self.completions = Cache(model, capacity.rows, capacity.completion_length)
        self._captured: dict[tuple[DecodeShape, SamplingParams], DecodePass] = {}

    @property
    def nbytes(self) -> int:
        return self.prompts.nbytes + self.completions.nbytes

    def grow(self, capacity: DecodeShape) -> None:
        """The caches keep their contents. The graphs are lost, so the pool must be this workspace's own."""
        if self.pool is not None:
            self.pool.close()
            self.pool, self._captured = GraphPool(), {}
        self.prompts = self._enlarged(self.prompts, capacity.prompts, capacity.prompt_length)
        self.completions = self._enlarged(self.completions, capacity.rows, capacity.completion_length)
        self.capacity = capacity

    def _enlarged(self, cache: Cache, slots: int, length: int) -> Cache:
        if (slots, length) == (cache.kv.slots, cache.kv.length):
            return cache
        larger = Cache(self.model, slots, length)
        larger.copy_all(cache)
        return larger

    def decode_pass(self, planned: Round, shape: DecodeShape, params: SamplingParams) -> DecodePass:
        """The pass that runs a round's steps. With graphs, the first use of a shape is collective."""
        self.prompts.kv.reach(shape.prompt_length)
        self.completions.kv.reach(shape.completion_length)
        if self.pool is None:
            return self._new_pass(planned, shape, params)
        self.capture(planned, shape, params)
        decode = self._captured[_graph_key(shape, params)]
        decode.state.load(self._new_pass(planned, shape, params).state)
        return decode

    def capture(self, planned: Round, shape: DecodeShape, params: SamplingParams) -> None:
        """The warm-up writes only the positions of the KV cache that the round's first step writes again."""
        key = _graph_key(shape, params)
        if self.pool is not None and key not in self._captured:
            self.prompts.kv.reach(shape.prompt_length)
            self.completions.kv.reach(shape.completion_length)
            decode = self._new_pass(planned, shape, params)
            steps = [functools.partial(decode.run_eagerly, vp_stage) for vp_stage in range(len(self.model.chunks))]
            with self.completions.states.frozen():
                decode.graphs = [self.pool.capture(step) for step in steps]
            self._captured[key] = decode

    def _new_pass(self, planned: Round, shape: DecodeShape, params: SamplingParams) -> DecodePass:
        with_history = params.repetition_penalty != 1 and self.model.topology.is_last_stage
        state = DecodeState(self.model, planned, shape, self.max_steps, with_history)
        return DecodePass(self.model, self.prompts, self.completions, state, params)


def _graph_key(shape: DecodeShape, params: SamplingParams) -> tuple[DecodeShape, SamplingParams]:
    # Only the host looks for a completion's end.
    return shape, dataclasses.replace(params, max_tokens=0, eos_ids=(), stop_length=None)


class BatchRunner:
    """Runs one decode batch of one rollout. `prompts` is the most that a batch of any replica holds."""

    def __init__(self, workspace: Workspace, batch: DecodeBatch, prompts: int) -> None:
        self.workspace, self.batch = workspace, batch
        self._multiple = workspace.model.topology.layout.forward_multiple
        self._buckets = buckets(workspace.capacity, prompts, self._multiple) if workspace.pool else []
        workspace.prompts.kv.clear()
        workspace.completions.kv.clear()

    def capture_all(self) -> None:
        """Capture every graph that this rollout or a later one like it can need, however its completions end."""
        for shape in self._buckets:
            self.workspace.capture(Round([], 0, [], {}), shape, self.batch.params)

    def plan(self) -> RoundSize:
        self._round = self.batch.plan(self.workspace.max_steps)
        for completion in (each for prefill in self._round.prefills for each in prefill.completions):
            completion.rope_shift = rope_shift(self.workspace.model.architecture, completion)
        return self._round.size()

    def passes(self, size: RoundSize) -> list[Pass]:
        """The planned round, filled up to `size`."""
        workspace, params = self.workspace, self.batch.params
        self._steps, self._decode = size.steps, None
        shape = size.decode_shape(self.batch.limit.completion_length).padded(self._multiple)
        shape = self._prepare(shape) if size.passes else shape
        if size.steps:
            self._decode = workspace.decode_pass(self._round, shape, params)
            self._decode.starts = self._round.starts() if workspace.completions.states.layers else []
        filler = [Prefill()] * (size.prefills - len(self._round.prefills))
        self._prefills = [self._prefill_pass(each, size.prefill_tokens) for each in self._round.prefills + filler]
        return [*self._prefills, *([self._decode] * size.steps if self._decode else [])]

    @property
    def sample_count(self) -> int:
        return sum(len(each.completions) for each in self._round.prefills) + len(self._round.running) * self._steps

    def samples(self) -> list[Tensor]:
        """On the last stage, after the passes: [2, n] parts that hold `sample_count` tokens and log-probs in all."""
        parts = [each.samples for each in self._prefills if each.samples is not None]
        if self._decode:
            decoded = self._decode.state.samples[: self._steps, :, : len(self._round.running)]
            parts.append(decoded.permute(1, 2, 0).flatten(1))
        return parts

    def record(self, samples: NDArray[np.float32]) -> None:
        """Take the joined parts of `samples`, as the host has read them."""
        if routed := self.batch.params.routing:
            self._record_experts(routed)
        rows = len(self._round.running)
        first, decoded = np.split(samples, [self.sample_count - rows * self._steps], axis=1)
        self._move(*self.batch.record(self._round, first, decoded.reshape(2, rows, self._steps)))

    def _record_experts(self, routed: RoutedLayers) -> None:
        model, running, steps = self.workspace.model, self._round.running, self._steps
        for each in self._prefills[: len(self._round.prefills)]:
            lengths = each.prefill.lengths
            computed = np.split(read_indices(model, routed, each.experts, sum(lengths)), np.cumsum(lengths)[:-1])
            self._record_prompt_experts(each.prefill, computed)
        if self._decode and running:
            chunks = [each[:, :steps].flatten(0, 1) for each in self._decode.state.experts.values()]
            decoded = np.split(read_indices(model, routed, chunks, len(running) * steps), len(running))
            for completion, own in zip(running, decoded, strict=True):
                completion.experts.append(own.copy())

    def _record_prompt_experts(self, prefill: Prefill, computed: list[ExpertIndices]) -> None:
        of_prompt = dict(zip(prefill.slots, computed, strict=True))
        for completion in prefill.completions:
            completion.experts.append(of_prompt[completion.share])

    def _prepare(self, needed: DecodeShape) -> DecodeShape:
        """The shape in which the round decodes."""
        return smallest_bucket(needed, self._buckets) if self._buckets else needed

    def _prefill_pass(self, prefill: Prefill, most_tokens: int) -> PrefillPass:
        workspace, params = self.workspace, self.batch.params
        return PrefillPass(workspace.model, workspace.prompts, prefill, params, most_tokens, self._tokens_of(prefill))

    def _move(self, completions: Sequence[Move], prompts: Sequence[Move]) -> None:
        self.workspace.completions.move(completions)
        self.workspace.prompts.move(prompts)

    def _tokens_of(self, prefill: Prefill) -> Tensor | None:
        rows = prefill.rows
        return self._decode.state.tokens[rows.start : rows.stop] if self._decode and rows else None
