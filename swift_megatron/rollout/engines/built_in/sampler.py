"""Spreads requests over the replicas, and runs each replica's decode batches round by round."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist

from swift_megatron.cpu.matmul import fast_matmuls
from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.graphs import GraphPool
from swift_megatron.rollout.engines.built_in.pipeline import Pass, run_pipelined
from swift_megatron.rollout.engines.built_in.results import gather_completions
from swift_megatron.rollout.engines.built_in.runner import BatchRunner, Workspace
from swift_megatron.rollout.engines.built_in.scheduler import DecodeBatch, RoundSize, partition
from swift_megatron.rollout.engines.built_in.shapes import DecodeShape, enclosing, uses_graphs
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.types import CompletionOutput
from swift_megatron.utils.transfer import to_device

# Decode steps for each time that the host waits for a GPU. A completion that ends keeps its row until then.
STEPS_PER_SYNC = 16
# The largest part of a card's memory that the KV cache may withhold from training between rollouts.
KEPT_CACHE_SHARE = 1 / 8


class BuiltInSampler:
    """Samples from `model`'s chunks. For sampling, CP acts as more DP: there are DP x CP replicas.

    The chunks must be in eval mode, with no parameter gather pending: a graph runs none of DDP's hooks. Between
    rollouts their weights may change in place only.
    """

    def __init__(self, model: ShardedModel, max_sequences: int) -> None:
        self.model, self.topology, self.max_sequences = model, model.topology, max_sequences
        layout = self.topology.layout
        self._on_gpu = self.topology.device.type == "cuda"
        # transformers' layers may read values on the host, which a capture forbids.
        self._uses_graphs = model.architecture.hosting is None and uses_graphs(
            self._on_gpu, model.chunks[0].config.transformer_impl
        )
        self._shares_experts = layout.ep * layout.etp > 1 and self.topology.dp_cp.size() > 1
        # Replicas that share experts wait twice in a round: for its size, and for its samples.
        self._max_steps = STEPS_PER_SYNC * (1 + self._shares_experts) if self._on_gpu else 1
        self._workspaces: list[Workspace] = []
        self._pool: GraphPool | None = None
        self._keeps_cache = False

    def sync(self) -> None:
        """The weights are the trainer's own, so there is nothing to copy."""

    def close(self) -> None:
        """Free the graphs and the KV cache."""
        if self._pool:
            self._pool.close()
        self._workspaces, self._pool = [], None

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        topology = self.topology
        replicas = partition(requests, topology.dp_cp.size())
        # One decode batch for each pipeline stage.
        num_batches = min(topology.layout.pp, self.max_sequences, max(map(len, replicas)))
        if not num_batches:
            return [[] for _ in requests]
        row_limits = [len(range(index, self.max_sequences, num_batches)) for index in range(num_batches)]
        batches = [
            [DecodeBatch(parts[index::num_batches], rows, params) for index, rows in enumerate(row_limits)]
            for parts in replicas
        ]
        # Every rank sizes its cache for the largest batch of any replica, so all capture the same graphs.
        limit = enclosing(batch.limit for batch in itertools.chain(*batches))
        own = batches[topology.dp_cp.rank()]
        self._reserve(num_batches, limit.padded(topology.layout.forward_multiple))
        with fast_matmuls(topology.device, self.model.dtype):
            self._run([BatchRunner(*pair, limit.prompts) for pair in zip(self._workspaces, own, strict=False)])
        if not self._keeps_cache:
            self.close()
        reports = topology.is_last_stage and topology.tp.rank() == 0
        finished = [completion for batch in own for completion in batch.finished] if reports else []
        return gather_completions(requests, finished, topology.device)

    def _reserve(self, count: int, needed: DecodeShape) -> None:
        """Have `count` workspaces that hold `needed`. A kept one grows when it must, and does not shrink."""
        kept = [workspace.capacity for workspace in self._workspaces]
        if len(kept) >= count and kept[0].holds(needed):
            return
        self.close()
        if self._uses_graphs:
            needed = enclosing([needed.with_room_for_longer_prompts(), *(kept if len(kept) == count else [])])
            self._pool = GraphPool()
        self._workspaces = [Workspace(self.model, needed, self._max_steps, self._pool) for _ in range(count)]
        self._keeps_cache = self._uses_graphs and self._is_small_on_every_rank()

    def _is_small_on_every_rank(self) -> bool:
        device = self.topology.device
        size = sum(each.prompts.nbytes + each.completions.nbytes for each in self._workspaces)
        is_small = size <= KEPT_CACHE_SHARE * torch.cuda.get_device_properties(device).total_memory
        if dist.get_world_size() == 1:
            return is_small
        everywhere = to_device([int(is_small)], device)
        dist.all_reduce(everywhere, dist.ReduceOp.MIN)
        return bool(everywhere)

    def _run(self, runners: list[BatchRunner]) -> None:
        for runner in runners if self._keeps_cache else ():
            runner.capture_all()
        if self._on_gpu:
            # The batches share each read. The pipeline drains for it, which over many steps costs little.
            for passes in self._rounds(runners):
                run_pipelined(self.topology, passes)
        else:
            # With a read after every pass, each batch takes its own and the pipeline stays full.
            apart = [(each for [passes] in self._rounds([runner]) for each in passes) for runner in runners]
            run_pipelined(self.topology, apart)

    def _rounds(self, runners: list[BatchRunner]) -> Iterator[list[list[Pass]]]:
        """Each round's passes, by batch. They must have run before the next round is asked for."""
        while True:
            sizes = [runner.plan() for runner in runners]
            sizes = self._agree(sizes) if self._shares_experts else sizes
            if not any(size.passes for size in sizes):
                return
            yield [runner.passes(size) for runner, size in zip(runners, sizes, strict=True)]
            self._read(runners)

    def _agree(self, sizes: list[RoundSize]) -> list[RoundSize]:
        """Other replicas send tokens to this one's experts, so it matches their passes, with filler if it has none."""
        table = to_device(sizes, self.topology.device)
        dist.all_reduce(table, dist.ReduceOp.MAX, self.topology.dp_cp)
        largest = [RoundSize(*row) for row in table.tolist()]
        if self._on_gpu:
            return largest
        # A CPU's round is one pass, and Megatron's dispatcher takes one of any kind and size.
        pairs = zip(sizes, largest, strict=True)
        return [own._replace(steps=1) if any_one.passes and not own.passes else own for own, any_one in pairs]

    def _read(self, runners: list[BatchRunner]) -> None:
        """Bring the round's samples from the last stage to the host of every stage."""
        topology, counts = self.topology, [runner.sample_count for runner in runners]
        if not any(counts):
            return
        if topology.is_last_stage:
            samples = torch.cat([part for runner in runners for part in runner.samples()], 1)
        else:
            samples = torch.empty(2, sum(counts), dtype=torch.float32, device=topology.device)
        if topology.layout.pp > 1:
            dist.broadcast(samples, group=topology.pp, group_src=topology.layout.pp - 1)
        for runner, part in zip(runners, np.split(samples.cpu().numpy(), np.cumsum(counts[:-1]), 1), strict=True):
            runner.record(part)
