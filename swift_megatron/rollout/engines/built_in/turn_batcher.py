"""Samples the turns of episodes by continuous batching, each from the cache of the turns before it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from swift_megatron.models.blocks.cache import KVSpec
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.lora.dora import holding_gains
from swift_megatron.models.model import ShardedModel
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.rollout.engines.built_in.passes import PrefillPass
from swift_megatron.rollout.engines.built_in.prefix_cache import Places
from swift_megatron.rollout.engines.built_in.prefix_pool import PrefixPool, Run, Transfer
from swift_megatron.rollout.engines.built_in.results import check_finite
from swift_megatron.rollout.engines.built_in.rounds import Rounds
from swift_megatron.rollout.engines.built_in.routing import of_all_stages
from swift_megatron.rollout.engines.built_in.runner import BatchRunner, Workspace
from swift_megatron.rollout.engines.built_in.scheduler import Move, PartialCompletion, Prefill
from swift_megatron.rollout.engines.built_in.shapes import DecodeShape, buckets, grown, smallest_bucket
from swift_megatron.rollout.engines.built_in.turn_prefill import TurnPrefillPass
from swift_megatron.rollout.engines.built_in.turn_scheduler import CacheTraits, TurnBatch, TurnPrefill
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.types import CompletionOutput, ExpertIndices, RoutedExperts, TurnRequest

# A CPU's round is one pass. Several ranks run this many between two of their meetings.
CPU_ROUNDS_PER_MEETING = 8


class TurnRunner(BatchRunner):
    """Runs a `TurnBatch` in a workspace that grows as its rounds need."""

    batch: TurnBatch

    def __init__(self, workspace: Workspace, batch: TurnBatch) -> None:
        super().__init__(workspace, batch, workspace.capacity.prompts)
        self._pool = PrefixPool(workspace.model)
        if routed := batch.params.routing:
            # The experts with which each token in the pool was computed.
            self._pool_experts = routed.zeros(0, len(routed.columns(workspace.model.chunks)))

    def _prepare(self, needed: DecodeShape) -> DecodeShape:
        workspace = self.workspace
        if not workspace.capacity.holds(needed):
            workspace.grow(grown(workspace.capacity, needed, self.batch.limit.rows).padded(self._multiple))
        if workspace.pool is None:
            return needed
        return smallest_bucket(needed, buckets(workspace.capacity, needed.prompts, self._multiple))

    def _prefill_pass(self, prefill: Prefill, most_tokens: int) -> PrefillPass:
        if not isinstance(prefill, TurnPrefill):
            return super()._prefill_pass(prefill, most_tokens)
        self._pool.fit(self.batch.prefixes)
        workspace = self.workspace
        operands = workspace.model, workspace.prompts, prefill, self.batch.params, most_tokens, self._tokens_of(prefill)
        return TurnPrefillPass(*operands, completions=workspace.completions, pool=self._pool)

    def _record_prompt_experts(self, prefill: Prefill, computed: list[ExpertIndices]) -> None:
        assert isinstance(prefill, TurnPrefill)
        for completion, reading, own in zip(prefill.completions, prefill.readings, computed, strict=True):
            self._store_experts(reading.places[reading.known :], own[reading.known - reading.start :])
            cached = self._pool_experts[reading.places[completion.routed_from : reading.start]]
            completion.experts += [cached, own[max(0, completion.routed_from - reading.start) :]]

    def _store_experts(self, places: Places, indices: ExpertIndices) -> None:
        if (missing := self.batch.prefixes.pool_size - len(self._pool_experts)) > 0:
            self._pool_experts = np.pad(self._pool_experts, [(0, missing + len(self._pool_experts)), (0, 0), (0, 0)])
        self._pool_experts[places] = indices

    def _move(self, completions: Sequence[Move], prompts: Sequence[Move]) -> None:
        if kept := self.batch.kept:
            rows = self.workspace.completions
            self._pool.fit(self.batch.prefixes)
            runs = [Run(each.row, each.stop - len(each.places), each.places) for each in kept]
            # One turn may have evicted another, and then the later copy must win.
            places = np.concatenate([run.places for run in runs])
            for together in [runs] if len(np.unique(places)) == len(places) else [[run] for run in runs]:
                Transfer(self._pool, rows.kv, together).to_pool()
            states = [(slice(each.snapshot, each.snapshot + 1), each.row) for each in kept if each.snapshot is not None]
            self._pool.snapshots.copy_from(rows.states, states)
        for each in kept if self.batch.params.routing else ():
            indices = self._round.running[each.row].routed_experts()
            self._store_experts(each.places, indices[len(indices) - len(each.places) :])
        super()._move(completions, prompts)


class BuiltInBatcher:
    """A `TurnBatcher`. Each group stays in one decode batch of one replica, which has a prefix cache of its own.

    Args:
        workspaces: One for each of this replica's batches.
        is_small: Whether this rank can spare their memory during training.
        on_close: Told whether all ranks can.
    """

    def __init__(
        self,
        rounds: Rounds,
        workspaces: list[Workspace],
        row_limits: list[int],
        params: SamplingParams,
        is_small: Callable[[], bool],
        on_close: Callable[[bool], None],
    ) -> None:
        self._rounds, self._topology, self._is_small, self._on_close = rounds, rounds.topology, is_small, on_close
        self._model, self._routed = workspaces[0].model, params.routing
        traits = _cache_traits(workspaces[0].model)
        self._runners = [
            TurnRunner(workspace, TurnBatch(rows, params, traits))
            for workspace, rows in zip(workspaces, row_limits, strict=True)
        ]
        self._arrival_of_group: dict[int, int] = {}
        self._all_small = True

    def add(self, ticket: int, request: TurnRequest) -> None:
        replicas = self._topology.dp_cp
        arrival = self._arrival_of_group.setdefault(request.group, len(self._arrival_of_group))
        batch, replica = divmod(arrival, replicas.size())
        if replica == replicas.rank():
            self._runners[batch % len(self._runners)].batch.add(ticket, request)

    def cancel(self, ticket: int) -> None:
        for runner in self._runners:
            runner.batch.cancel(ticket)

    def release(self, episode: int) -> None:
        for runner in self._runners:
            runner.batch.release(episode)

    @torch.no_grad()
    def step(self) -> dict[int, CompletionOutput]:
        topology = self._topology
        is_one_pass = topology.device.type == "cpu"
        with holding_gains(self._model.lora_factors):
            self._rounds.run(self._runners, CPU_ROUNDS_PER_MEETING if is_one_pass and topology.layout.world > 1 else 1)
        finished = {ticket: each for runner in self._runners for ticket, each in runner.batch.take_finished().items()}
        reports = topology.is_last_stage and topology.tp.rank() == 0
        own = {ticket: _output(each) for ticket, each in finished.items() if reports}
        if self._routed:
            for ticket, each in zip(own, of_all_stages(self._model, self._routed, [*finished.values()]), strict=True):
                own[ticket] = replace(own[ticket], routed_experts=RoutedExperts(each))
        shares = gather_objects((own, self._is_small()), topology.host)
        self._all_small = all(is_small for _, is_small in shares)
        outputs = {ticket: output for share, _ in shares for ticket, output in share.items()}
        for output in outputs.values():
            check_finite(output.logprobs)
        return outputs

    def close(self) -> None:
        self._runners = []
        self._on_close(self._all_small)


def _output(completion: PartialCompletion) -> CompletionOutput:
    tokens, logprobs = np.array(completion.tokens, np.int32), np.array(completion.logprobs, np.float32)
    return CompletionOutput(tokens, logprobs, truncated=not completion.stopped)


def _cache_traits(model: ShardedModel) -> CacheTraits:
    """From all layers, so that every stage plans alike."""
    layers = model.architecture.layers
    specs = [spec for spec in model.architecture.caches(range(len(layers))).values() if isinstance(spec, KVSpec)]

    def elements(tokens: int) -> int:
        return sum(spec.elements(tokens, tp=1) for spec in specs)

    return CacheTraits(
        pool_tokens=lambda length: elements(length) // elements(1) if specs else length,
        window=min((spec.window for spec in specs if spec.window), default=None),
        recurrent=any(isinstance(layer, Layer) and layer.self_attention.state() for layer in layers),
    )
