"""Pipelines one decode batch per PP stage."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch.distributed as dist
from torch import Tensor

from swift_megatron.parallel.topology import Topology


class Pass(Protocol):
    @property
    def next_tokens(self) -> Tensor | None:
        """What the last stage fills in and the first stage needs for the batch's next pass, if anything."""

    def incoming(self) -> Tensor | None:
        """Room for the hidden states that the stage before sends."""

    def forward(self, vp_stage: int, received: Tensor | None) -> Tensor: ...


def run_pipelined(topology: Topology, batches: Sequence[Iterable[Pass]]) -> None:
    """Run each batch's passes in order. All stages ask for a batch's next pass at the same point.

    Batch i starts at tick i and moves on one chunk a tick, so no two batches are ever on the same stage.
    """
    stages, stage = topology.layout.pp, topology.pp.rank()
    chunks = stages * topology.layout.vpp
    unfinished = {index: iter(passes) for index, passes in enumerate(batches)}
    current: dict[int, Pass] = {}
    received = None
    for tick in itertools.count():
        if (starting := tick % chunks) in unfinished:
            current.pop(starting, None)
            if (following := next(unfinished[starting], None)) is None:
                del unfinished[starting]
            else:
                current[starting] = following
        if not unfinished:
            return
        outgoing = incoming = None
        for index, each in current.items():
            chunk = (tick - index) % chunks
            is_last = chunk == chunks - 1
            if chunk % stages == stage:
                hidden = each.forward(chunk // stages, received if chunk else None)
                outgoing = each.next_tokens if is_last else hidden
            if (chunk + 1) % stages == stage:
                incoming = each.next_tokens if is_last else each.incoming()
        if stages > 1:
            _pass_on(topology.pp, outgoing, incoming)
        received = incoming


def _pass_on(group: dist.ProcessGroup, outgoing: Tensor | None, incoming: Tensor | None) -> None:
    operations = []
    for operation, tensor, offset in ((dist.isend, outgoing, 1), (dist.irecv, incoming, -1)):
        if tensor is not None:
            peer = (group.rank() + offset) % group.size()
            operations.append(dist.P2POp(operation, tensor.contiguous(), group=group, group_peer=peer))
    # With NCCL it is the stream that waits, not the host.
    for request in dist.batch_isend_irecv(operations) if operations else ():
        request.wait()
