"""Spreads requests over the replicas, and owns the caches in which they decode."""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from swift_megatron.models.lora.dora import holding_gains
from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.graphs import GraphPool
from swift_megatron.rollout.engines.built_in.results import gather_completions
from swift_megatron.rollout.engines.built_in.rounds import Rounds
from swift_megatron.rollout.engines.built_in.routing import of_all_stages
from swift_megatron.rollout.engines.built_in.runner import BatchRunner, Workspace
from swift_megatron.rollout.engines.built_in.scheduler import DecodeBatch, partition
from swift_megatron.rollout.engines.built_in.shapes import DecodeShape, enclosing, uses_graphs
from swift_megatron.rollout.engines.built_in.turn_batcher import BuiltInBatcher
from swift_megatron.rollout.engines.collective import CollectiveEngine
from swift_megatron.rollout.engines.interface import InferenceEngine, Request, SamplingParams
from swift_megatron.types import CompletionOutput
from swift_megatron.utils.transfer import to_device

# The largest part of a card's memory that the KV cache may withhold from training between rollouts.
KEPT_CACHE_SHARE = 1 / 8


class BuiltInSampler:
    """Samples from `model`'s chunks. For sampling, CP acts as more DP: there are DP x CP replicas.

    The chunks must be in eval mode, with no parameter gather pending: a graph runs none of DDP's hooks. Between
    rollouts their weights may change in place only.
    """

    def __init__(self, model: ShardedModel, max_sequences: int) -> None:
        self.model, self.topology, self.max_sequences = model, model.topology, max_sequences
        # transformers' layers may read values on the host, which a capture forbids.
        self._uses_graphs = model.architecture.hosting is None and uses_graphs(
            self.topology.device.type == "cuda", model.chunks[0].config.transformer_impl
        )
        self._rounds = Rounds(model)
        self._workspaces: list[Workspace] = []
        self._keeps_cache = self._serves_turns = False

    def sync(self) -> None:
        """The weights are the trainer's own, so there is nothing to copy."""

    def close(self) -> None:
        """Free the graphs and the KV cache."""
        for workspace in self._workspaces:
            if workspace.pool:
                workspace.pool.close()
        self._workspaces, self._serves_turns = [], False

    def engine(self, params: SamplingParams) -> InferenceEngine:
        return CollectiveEngine(self.batcher(params), self.topology.host)

    def batcher(self, params: SamplingParams) -> BuiltInBatcher:
        row_limits = self._row_limits(min(self.topology.layout.pp, self.max_sequences))
        if not self._serves_turns:
            self.close()
            least = DecodeShape(1, 1, 1, 1, 1).padded(self.topology.layout.forward_multiple)
            self._workspaces = [Workspace(self.model, least, self._rounds.max_steps, self._pool()) for _ in row_limits]
            self._serves_turns = True

        def end_rollout(keeps_cache: bool) -> None:
            if not (self._uses_graphs and keeps_cache):
                self.close()

        return BuiltInBatcher(self._rounds, self._workspaces, row_limits, params, self._is_small, end_rollout)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        topology = self.topology
        replicas = partition(requests, topology.dp_cp.size())
        # One decode batch for each pipeline stage.
        num_batches = min(topology.layout.pp, self.max_sequences, max(map(len, replicas)))
        if not num_batches:
            return [[] for _ in requests]
        row_limits = self._row_limits(num_batches)
        batches = [
            [DecodeBatch(parts[index::num_batches], rows, params) for index, rows in enumerate(row_limits)]
            for parts in replicas
        ]
        # Every rank sizes its cache for the largest batch of any replica, so all capture the same graphs.
        limit = enclosing(batch.limit for batch in itertools.chain(*batches))
        own = batches[topology.dp_cp.rank()]
        self._reserve(num_batches, limit.padded(topology.layout.forward_multiple))
        runners = [BatchRunner(*pair, limit.prompts) for pair in zip(self._workspaces, own, strict=False)]
        with holding_gains(self.model.lora_factors):
            for runner in runners if self._keeps_cache else ():
                runner.capture_all()
            self._rounds.run(runners)
        if not self._keeps_cache:
            self.close()
        reports = topology.is_last_stage and topology.tp.rank() == 0
        finished = [completion for batch in own for completion in batch.finished]
        experts = of_all_stages(self.model, params.routing, finished) if params.routing else None
        return gather_completions(requests, finished if reports else [], topology.device, experts)

    def _row_limits(self, batches: int) -> list[int]:
        return [len(range(index, self.max_sequences, batches)) for index in range(batches)]

    def _pool(self) -> GraphPool | None:
        return GraphPool() if self._uses_graphs else None

    def _reserve(self, count: int, needed: DecodeShape) -> None:
        """Have `count` workspaces that hold `needed`. A kept one grows when it must, and does not shrink."""
        kept = [workspace.capacity for workspace in self._workspaces if not self._serves_turns]
        if len(kept) >= count and kept[0].holds(needed):
            return
        self.close()
        if self._uses_graphs:
            needed = enclosing([needed.with_room_for_longer_prompts(), *(kept if len(kept) == count else [])])
        pool = self._pool()
        self._workspaces = [Workspace(self.model, needed, self._rounds.max_steps, pool) for _ in range(count)]
        self._keeps_cache = self._uses_graphs and self._is_small_on_every_rank()

    def _is_small(self) -> bool:
        """Whether the caches have graphs, and can stay for their sake."""
        if not self._uses_graphs:
            return False
        size = sum(workspace.nbytes for workspace in self._workspaces)
        return bool(size <= KEPT_CACHE_SHARE * torch.cuda.get_device_properties(self.topology.device).total_memory)

    def _is_small_on_every_rank(self) -> bool:
        device, is_small = self.topology.device, self._is_small()
        if dist.get_world_size() == 1:
            return is_small
        everywhere = to_device([int(is_small)], device)
        dist.all_reduce(everywhere, dist.ReduceOp.MIN)
        return bool(everywhere)
