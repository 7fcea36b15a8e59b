"""Runs a replica's decode batches round by round."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist

from swift_megatron.cpu.matmul import fast_matmuls
from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.pipeline import Pass, run_pipelined
from swift_megatron.rollout.engines.built_in.runner import BatchRunner
from swift_megatron.rollout.engines.built_in.scheduler import RoundSize
from swift_megatron.utils.transfer import to_device

# Decode steps for each time that the host waits for a GPU. A completion that ends keeps its row until then.
STEPS_PER_SYNC = 16


class Rounds:
    """Attributes:
    max_steps: The most decode steps in a round.
    """

    def __init__(self, model: ShardedModel) -> None:
        self.topology, self._dtype = model.topology, model.dtype
        layout = self.topology.layout
        self._on_gpu = self.topology.device.type == "cuda"
        self._shares_experts = layout.ep * layout.etp > 1 and self.topology.dp_cp.size() > 1
        # Replicas that share experts wait twice in a round: for its size, and for its samples.
        self.max_steps = STEPS_PER_SYNC * (1 + self._shares_experts) if self._on_gpu else 1

    def run(self, runners: Sequence[BatchRunner], most: int | None = None) -> None:
        """Until the batches are empty, or each has had `most` rounds."""
        with fast_matmuls(self.topology.device, self._dtype):
            if self._on_gpu:
                # The batches share each read. The pipeline drains for it, which over many steps costs little.
                for passes in self._rounds(runners, most):
                    run_pipelined(self.topology, passes)
            else:
                # With a read after every pass, each batch takes its own and the pipeline stays full.
                apart = [(each for [passes] in self._rounds([runner], most) for each in passes) for runner in runners]
                run_pipelined(self.topology, apart)

    def _rounds(self, runners: Sequence[BatchRunner], most: int | None) -> Iterator[list[list[Pass]]]:
        """Each round's passes, by batch. They must have run before the next round is asked for."""
        for _ in itertools.islice(itertools.count(), most):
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

    def _read(self, runners: Sequence[BatchRunner]) -> None:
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
