"""Spreads requests over the replicas, and moves each replica's lanes round its pipeline."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.errors import RunError
from swift_megatron.models.model import ShardedModel
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.cpu_matmul import fast_products
from swift_megatron.rollout.built_in.lanes import Answer, Lane, deal
from swift_megatron.rollout.built_in.passes import LaneRunner
from swift_megatron.rollout.interface import Request, SamplingParams
from swift_megatron.types import Completion


class BuiltInSampler:
    """Samples from `model`'s chunks, which must be in eval mode. Each DP and CP rank is a replica of its own."""

    def __init__(self, model: ShardedModel, max_sequences: int) -> None:
        self.model, self.topology, self.max_sequences = model, model.topology, max_sequences

    def sync(self) -> None:
        """The weights are the trainer's own, so there is nothing to copy."""

    def close(self) -> None:
        """The cache lives only as long as one `generate`."""

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        topology = self.topology
        dealt = deal(requests, topology.dp_cp.size())
        shares = dealt[topology.dp_cp.rank()]
        count = min(topology.layout.pp, self.max_sequences, max(map(len, dealt)))
        lanes = [
            Lane(shares[lane::count], len(range(lane, self.max_sequences, count)), params) for lane in range(count)
        ]
        with fast_products(topology.device, self.model.dtype):
            self._circulate([LaneRunner(self.model, lane, params) for lane in lanes])
        own = {}
        if topology.is_last_stage and topology.tp.rank() == 0:
            finished = (answer for lane in lanes for answer in lane.finished)
            own = {(answer.share.index, answer.member): _completion(answer, params) for answer in finished}
        completions = {place: completion for part in gather_objects(own) for place, completion in part.items()}
        if not all(np.isfinite(completion.logprobs).all() for completion in completions.values()):
            raise RunError(
                "The policy gave a log-prob that is not a finite number while sampling. Its weights may have "
                "diverged: lower --lr, or use --torch_dtype bfloat16 if float16 overflowed."
            )
        return [[completions[index, member] for member in range(each.count)] for index, each in enumerate(requests)]

    def _circulate(self, runners: list[LaneRunner]) -> None:
        """Lane i starts at tick i and moves on one chunk a tick, so no two lanes are ever on the same stage."""
        layout, stage = self.topology.layout, self.topology.pp.rank()
        last_chunk = layout.pp * layout.vpp - 1
        unfinished = dict(enumerate(runners))
        received = None
        for tick in itertools.count():
            at_chunk = {(tick - lane) % (last_chunk + 1): lane for lane in unfinished if lane <= tick}
            if 0 in at_chunk and not self._begin(runners[at_chunk[0]]):
                del unfinished[at_chunk.pop(0)]
            if not unfinished:
                return
            outgoing = incoming = hidden = None
            for chunk, lane in at_chunk.items():
                if chunk % layout.pp == stage:
                    hidden = runners[lane].forward(chunk // layout.pp, received if chunk else None)
                    outgoing = hidden if chunk < last_chunk else None
                if chunk < last_chunk and (chunk + 1) % layout.pp == stage:
                    incoming = runners[lane].incoming()
            self._pass_on(outgoing, incoming)
            received = incoming
            if last_chunk in at_chunk:
                self._end(runners[at_chunk[last_chunk]], hidden)

    def _begin(self, runner: LaneRunner) -> bool:
        """Choose the lane's next pass, and say whether it needs one."""
        runner.current = runner.lane.next_pass()
        topology, busy = self.topology, bool(runner.current.answers)
        if topology.layout.ep * topology.layout.etp == 1 or topology.dp_cp.size() == 1:
            return busy
        # Other replicas send tokens to this one's experts, so it runs filler until they too are done.
        working = torch.tensor([int(busy)], device=topology.device)
        dist.all_reduce(working, group=topology.dp_cp)
        return bool(working)

    def _pass_on(self, outgoing: Tensor | None, incoming: Tensor | None) -> None:
        group, operations = self.topology.pp, []
        for operation, tensor, offset in ((dist.isend, outgoing, 1), (dist.irecv, incoming, -1)):
            if tensor is not None:
                peer = (group.rank() + offset) % group.size()
                operations.append(dist.P2POp(operation, tensor.contiguous(), group=group, group_peer=peer))
        for request in dist.batch_isend_irecv(operations) if operations else ():
            request.wait()

    def _end(self, runner: LaneRunner, hidden: Tensor | None) -> None:
        """The last stage draws, and every stage learns the tokens."""
        assert runner.current is not None
        topology, count = self.topology, len(runner.current.answers)
        if not count:
            return
        if topology.is_last_stage:
            assert hidden is not None
            drawn = runner.choose(hidden)
        else:
            drawn = torch.empty(2, count, dtype=torch.float64, device=topology.device)
        if topology.layout.pp > 1:
            dist.broadcast(drawn, group=topology.pp, group_src=topology.layout.pp - 1)
        runner.record(drawn)


def _completion(answer: Answer, params: SamplingParams) -> Completion:
    truncated = answer.tokens[-1] not in params.eos_ids
    return Completion(np.array(answer.tokens, np.int32), np.array(answer.logprobs, np.float32), truncated)
