"""The few collectives that Megatron-Core does not already offer."""

import json
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.errors import ConfigError
from swift_megatron.utils.metrics import MetricState, merge

T = TypeVar("T")

# Room for about 200 of one rank's metrics, names included.
METRIC_BYTES = 16384

# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def gather_rows(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's tensor, stacked on a new first dimension, without gradient."""
    if group.size() == 1:
        return tensor[None]
    gathered = tensor.new_empty(group.size() * tensor.numel())
    all_gather_single(gathered, tensor.reshape(-1), group=group)
    return gathered.view(group.size(), *tensor.shape)


def gather_objects(item: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's item, in rank order. With `Topology.host` as the group, none passes through a GPU."""
    items: list[Any] = [item] * dist.get_world_size()
    if len(items) > 1:
        dist.all_gather_object(items, item, group)
    return items


def require_equal(own: Mapping[str, object], group: dist.ProcessGroup | None = None) -> None:
    """Refuse, on all ranks, inputs that differ between them. The keys say what each value stands for."""
    first, *others = gather_objects(own, group)
    for rank, theirs in enumerate(others, 1):
        for what in (what for what in first if theirs.get(what) != first[what]):
            raise ConfigError(
                f"Rank {rank} has other {what} than rank 0. Give every rank the same, and all of them: the run shares "
                "out the work itself. If the script draws anything at random, give it a seed."
            )


def exchange_objects(outgoing: Mapping[int, T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Send each item to its rank alone. Returns what came, in rank order. `group` holds all ranks."""
    ranks = range(dist.get_world_size())
    if len(ranks) == 1:
        return list(outgoing.values())
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    parts = [pickle.dumps([outgoing[rank]] if rank in outgoing else []) for rank in ranks]
    lengths, counts = list(map(len, parts)), torch.empty(len(ranks), dtype=torch.int64, device=device)
    dist.all_to_all_single(counts, torch.tensor(lengths, device=device), group=group)
    sizes, sent = counts.tolist(), torch.frombuffer(bytearray().join(parts), dtype=torch.uint8).to(device)
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, lengths, group=group)
    return [item for part in received.cpu().split(sizes) for item in pickle.loads(part.numpy().data)]


def from_main_rank(compute: Callable[[], T]) -> T:
    """Run `compute` on rank 0 and give every rank its result."""
    result: list[Any] = [compute() if dist.get_rank() == 0 else None]
    if dist.get_world_size() > 1:
        dist.broadcast_object_list(result, src=0)
    return result[0]


def reduce_metrics(state: MetricState, host_group: dist.ProcessGroup) -> MetricState:
    """Combine all ranks' metrics, as a rule in one collective.

    Ranks hold different keys (a first stage has almost none), so names travel with the values in a buffer of fixed
    size. A rank that needs more room sends its size instead, and all gather again. JSON keeps every float64 bit.
    """

    def gather(text: str, size: int) -> list[Any]:
        buffer = torch.frombuffer(bytearray(text.ljust(size), "ascii"), dtype=torch.uint8)
        return [json.loads(row.tobytes()) for row in gather_rows(buffer, host_group).numpy()]

    packed = json.dumps(state)
    states = gather(packed if len(packed) <= METRIC_BYTES else str(len(packed)), METRIC_BYTES)
    sizes = [each for each in states if isinstance(each, int)]
    return merge(gather(packed, max(sizes)) if sizes else states)
