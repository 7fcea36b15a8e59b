"""Makes the policy's routers use given experts, and brings each rank the indices of its own samples and layers."""

import base64
import functools
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.models.layers.expert_choices import ExpertChoices, RecordedChoices, ReplayedChoices
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.routed_layers import RoutedLayers
from swift_megatron.ops.packing import Indices, lay_out, prefixes_of
from swift_megatron.parallel.collectives import exchange_objects, gather_objects, gather_rows
from swift_megatron.types import Completion, ExpertIndices, Routing, Sample
from swift_megatron.utils.metrics import MetricWindow
from swift_megatron.utils.transfer import to_device

# Each pack of a pass, and its choices in all of this rank's chunks.
_Recorded = dict[tuple[Sample, ...], tuple[MicroBatch, RecordedChoices]]


class RouterReplay:
    """From its creation on, `model` follows each completion's `routing`. Other models that read the packs do not.

    Every public method is collective.
    """

    def __init__(self, model: ShardedModel, metrics: Callable[[], MetricWindow]) -> None:
        self._topology, self._metrics = model.topology, metrics
        self._routed = RoutedLayers.of(model.architecture)
        self._columns = self._routed.columns(model.chunks)
        self._recorded: _Recorded | None = None
        for chunk in model.chunks:
            chunk.choices_for = functools.partial(self._choices, self._routed.columns([chunk]))

    def distribute(
        self,
        samples: Sequence[Sample],
        held: Mapping[int, ExpertIndices],
        plan: Callable[[Sequence[Sample]], ReplicaBatch],
        *,
        plans_by_routing: bool = True,
    ) -> ReplicaBatch:
        """This replica's share of `samples`, each with its routing if any rank has its indices.

        Args:
            held: The indices of all layers that this rank has, by the sample's place.
            plans_by_routing: Whether `plan` is to know which prefixes were routed apart.
        """
        host, rank = self._topology.host, dist.get_rank()
        everyones = gather_objects({place: self._routed.digests(each) for place, each in held.items()}, host)
        digests = {place: each for own in everyones for place, each in own.items()}
        senders = {place: sender for sender, own in enumerate(everyones) for place in own}
        samples = list(samples)
        for place, each in digests.items() if plans_by_routing else ():
            completion = replace(samples[place].completions[0], routing=Routing(each))
            samples[place] = replace(samples[place], completions=(completion,))
        rollout = plan(samples)
        wanted = gather_objects((list(map(_place, rollout.completions)), self._columns), host)
        outgoing = {
            receiver: {place: held[place][:, columns] for place in places if senders.get(place) == rank}
            for receiver, (places, columns) in enumerate(wanted)
        }
        received = exchange_objects(outgoing, host)
        return _with(rollout, {at: Routing(digests[at], each) for part in received for at, each in part.items()})

    def record(self, forward_pass: Callable[[], ReplicaBatch]) -> ReplicaBatch:
        """Run a forward-only pass over a rollout, and attach the choices that it made."""
        recorded: _Recorded = {}
        self._recorded = recorded
        try:
            rollout = forward_pass()
        finally:
            self._recorded = None
        indices: dict[int, ExpertIndices] = {}
        for batch, choices in recorded.values():
            in_pack = self._whole_pack(batch, choices)
            for sample, rows, places in _read_rows(batch):
                (completion,) = sample.completions
                empty = self._routed.zeros(len(sample.prompt) + len(completion.tokens), len(self._columns))
                indices.setdefault(_place(completion), empty)[rows] = in_pack[places]
        own = {place: self._routed.digests(each, self._columns) for place, each in indices.items()}
        stages = exchange_objects(
            dict.fromkeys(dist.get_process_group_ranks(self._topology.pp), own), self._topology.host
        )
        digests = {place: functools.reduce(np.add, (stage[place] for stage in stages)) for place in own}
        return _with(rollout, {place: Routing(digests[place], each) for place, each in indices.items()})

    def to_json(self, rollout: ReplicaBatch) -> dict[str, str]:
        """On the main rank, the indices of all samples and layers, by the sample's place."""
        topology, parts = self._topology, defaultdict(list)
        own: dict[int, Any] = {_place(each): each.routing.indices for each in rollout.completions if each.routing}
        reports = topology.tp.rank() == topology.cp.rank() == 0
        for columns, stage in exchange_objects({0: (self._columns, own)} if reports else {}, topology.host):
            for place, each in stage.items():
                parts[str(place)].append((columns, each))
        return {place: encoded(self._routed.joined(each)) for place, each in parts.items()}

    def _choices(self, columns: list[int], batch: MicroBatch) -> ExpertChoices | None:
        if self._recorded is not None:
            # A rank's chunks read a pack in the order of their layers. Filler has nothing to record.
            key = tuple(batch.samples)
            return self._recorded.setdefault(key, (batch, RecordedChoices.of(self._routed.dtype)))[1] if key else None
        if not columns:
            return None
        length = len(batch.tokens) * self._topology.cp.size()
        indices, copies = self._routed.zeros(length, len(columns)), np.zeros(length, np.int32)
        first = self._columns.index(columns[0])
        for sample, rows, places in _read_rows(batch):
            if (routing := sample.completions[0].routing) and routing.indices is not None:
                indices[places] = routing.indices[rows, first : first + len(columns)]
                copies[places] += 1
        topology = self._topology
        own = np.split(batch.attention.layout.tokens, self._shards)[topology.tp.rank() % self._shards]
        by_layer = to_device(indices[own], topology.device).unbind(1)
        return ReplayedChoices(
            {self._routed.layers[column] + 1: each for column, each in zip(columns, by_layer, strict=True)},
            to_device(copies[own], topology.device),
            self._metrics() if torch.is_grad_enabled() else None,
        )

    @property
    def _shards(self) -> int:
        """Among how many TP ranks a router's tokens are split."""
        return self._topology.tp.size() if self._topology.layout.sequence_parallel else 1

    def _whole_pack(self, batch: MicroBatch, choices: RecordedChoices) -> ExpertIndices:
        topology, ranks = self._topology, self._topology.cp.size()
        if not self._columns:
            return self._routed.zeros(len(batch.tokens) * ranks, 0)
        own = choices.stacked()
        groups = [topology.tp, topology.cp] if self._shards > 1 else [topology.cp]
        order = np.concatenate([lay_out(batch.attention.layout.pack, ranks, rank).tokens for rank in range(ranks)])
        return gathered_indices(own, groups)[np.argsort(order)]


def gathered_indices(own: Tensor, groups: Iterable[Any]) -> ExpertIndices:
    """On the host, the tokens of all ranks of each group in turn."""
    for group in groups:
        # No backend gathers int16.
        own = gather_rows(own.contiguous().view(torch.uint8), group).flatten(0, 1).view(own.dtype)
    return own.cpu().numpy()


def encoded(indices: ExpertIndices) -> str:
    """As vLLM sends them: a .npy file in base64."""
    file = io.BytesIO()
    np.save(file, indices)
    return base64.b64encode(file.getbuffer()).decode()


def decoded(text: str) -> ExpertIndices:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)


def _read_rows(batch: MicroBatch) -> Iterator[tuple[Sample, Indices, Indices]]:
    """For each sequence: its sample, the rows of its `Routing` that are read, and their places in the pack."""
    bounds, leaves = np.cumsum([0, *(each.length for each in batch.segments)]), iter(batch.leaves)
    for sample in batch.samples:
        (completion,) = sample.completions
        for rows in completion.along_sequences(np.arange(len(sample.prompt) + len(completion.tokens))):
            leaf = next(leaves)
            path = (*prefixes_of(batch.segments, leaf), leaf)
            yield sample, rows[:-1], np.concatenate([np.arange(bounds[each], bounds[each + 1]) for each in path])


def _place(completion: Completion) -> int:
    return int(completion.values["index"])


def _with(rollout: ReplicaBatch, routings: Mapping[int, Routing]) -> ReplicaBatch:
    return rollout.map_completions(lambda each: replace(each, routing=routings.get(_place(each))))
