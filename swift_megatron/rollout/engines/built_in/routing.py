"""The experts that this rank's routers chose while sampling, from the device to whole completions."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.engine.router_replay import gathered_indices
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.routed_layers import RoutedLayers
from swift_megatron.parallel.collectives import exchange_objects
from swift_megatron.rollout.engines.built_in.scheduler import PartialCompletion
from swift_megatron.types import ExpertIndices


def read_indices(model: ShardedModel, routed: RoutedLayers, chunks: Sequence[Tensor], tokens: int) -> ExpertIndices:
    """The first `tokens` rows in this rank's layers, from each chunk's [t or t / tp, layers, top-k]."""
    if not chunks:
        return routed.zeros(tokens, 0)
    groups = [model.topology.tp] if model.topology.layout.sequence_parallel else []
    return gathered_indices(torch.cat(list(chunks), 1), groups)[:tokens]


def of_all_stages(
    model: ShardedModel, routed: RoutedLayers, finished: Sequence[PartialCompletion]
) -> list[ExpertIndices]:
    """Collective. Each completion's indices in all layers, on the rank that reports it. The others get none."""
    topology, outgoing = model.topology, {}
    if topology.tp.rank() == 0:
        own = [each.routed_experts() for each in finished]
        outgoing[dist.get_global_rank(topology.pp, topology.layout.pp - 1)] = routed.columns(model.chunks), own
    stages = exchange_objects(outgoing, topology.host) if topology.layout.pp > 1 else list(outgoing.values())
    return [routed.joined((columns, own[at]) for columns, own in stages) for at in range(len(finished)) if stages]
