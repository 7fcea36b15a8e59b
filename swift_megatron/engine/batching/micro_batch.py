"""Samples packed into one row of tokens, with each shared prefix once, and the way back from tokens to sequences."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift_megatron.algorithms.sequences import Sequences
from swift_megatron.engine.batching.prefix_tree import Runs
from swift_megatron.engine.batching.sharing import packed_length, runs_of
from swift_megatron.models.layers.router_losses import RoutedTokens
from swift_megatron.models.spec import ModelSpec
from swift_megatron.models.vision.placed import PlacedImages, PlacedSequence
from swift_megatron.ops.attention import PackedAttention
from swift_megatron.ops.packing import Indices, Segment, lay_out, prefixes_of
from swift_megatron.parallel.layout import Layout
from swift_megatron.parallel.topology import Topology
from swift_megatron.types import Completion, Sample
from swift_megatron.utils.metrics import MetricWindow
from swift_megatron.utils.transfer import to_device


def padded_runs(samples: Sequence[Sample], layout: Layout, share_prompts: bool) -> Runs:
    """A pack's segments, the last of which is its padding. Filler has no tokens of its own, and is all padding."""
    runs = runs_of(samples, share_prompts)
    padding = -runs.length % layout.token_multiple if runs.length else layout.token_multiple
    runs.add(np.zeros(padding, np.int32), None)
    return runs


def _places(runs: Runs, bounds: Indices, leaf: int) -> Indices:
    """Of a sequence's tokens in the pack, whose segments start at `bounds`."""
    path = (*prefixes_of(runs.segments, leaf), leaf)
    return np.concatenate([np.arange(bounds[each], bounds[each + 1]) for each in path])


def _sources(samples: Sequence[Sample], runs: Runs) -> Indices:
    """For each scored token, the place in the pack of the token before it in its own sequence."""
    bounds, leaves = np.cumsum([0, *map(len, runs.tokens)]), iter(runs.leaves)
    sources = [np.zeros(0, np.int64)]
    for sample in samples:
        for completion in sample.completions:
            for sequence, part in completion.sequences(sample.prompt):
                places = _places(runs, bounds, next(leaves))
                scored = np.flatnonzero(completion.weights[part]) + len(sequence) - (part.stop - part.start)
                if len(scored) and not scored[0]:
                    raise ValueError(f"Row {sample.row} scores the first token of a sequence, which nothing predicts.")
                sources.append(places[scored - 1])
    return np.concatenate(sources)


def _placed_images(samples: Sequence[Sample], runs: Runs, own: Indices | None) -> PlacedImages | None:
    if not any(sample.images for sample in samples):
        return None
    bounds, leaves, sequences = np.cumsum([0, *map(len, runs.tokens)]), iter(runs.leaves), []
    for sample in samples:
        for completion in sample.completions:
            for sequence, _ in completion.sequences(sample.prompt):
                sequences.append(PlacedSequence.of(sequence, sample.images, _places(runs, bounds, next(leaves))))
    return PlacedImages(sequences, runs.length, own) if any(each.images for each in sequences) else None


@dataclass(frozen=True)
class MicroBatch:
    """A pack on this rank. With no samples it is filler: it runs like any other and scores nothing.

    Tensors of length n have one entry for each scored token of the whole pack, on every CP rank.

    Attributes:
        tokens: [t] ids that this CP rank reads.
        sequences: Which completion each of the n scored tokens belongs to. One with forks is still one sequence here.
        weights: [n] their loss weights.
        slots: [m] which of the n this CP rank predicts.
        sources: [m] the local token whose hidden state predicts each.
        targets: [m] their ids.
        num_tokens: The count that `loss_func` returns to Megatron: the pack's part of `Totals.tokens` on CP rank 0,
            and else 0. It only scales the gradients.
        count_flops: Called with a model's spec when its last chunk runs this pack.
        segments: The pack's runs of tokens, without padding.
        leaves: The last segment of each sequence.
        images: None in a pack without any.
    """

    samples: Sequence[Sample]
    tokens: Tensor
    attention: PackedAttention
    routing: RoutedTokens | None
    sequences: Sequences
    weights: Tensor
    slots: Tensor
    sources: Tensor
    targets: Tensor
    num_tokens: Tensor
    count_flops: Callable[[ModelSpec], None] | None = None
    segments: Sequence[Segment] = ()
    leaves: Sequence[int] = ()
    images: PlacedImages | None = None

    @classmethod
    def pack(
        cls,
        samples: Sequence[Sample],
        topology: Topology,
        router_metrics: MetricWindow | None = None,
        *,
        share_prompts: bool = False,
        transformer_engine: bool = False,
    ) -> "MicroBatch":
        """Router losses are taken only where there is a `router_metrics` to record them."""
        runs = padded_runs(samples, topology.layout, share_prompts)
        segments = runs.segments
        completions = [completion for sample in samples for completion in sample.completions]
        targets = [np.zeros(0, np.int64), *(each.tokens[each.weights != 0] for each in completions)]
        weights = [np.zeros(0, np.float32), *(each.weights[each.weights != 0] for each in completions)]

        layout = lay_out(segments, topology.cp.size(), topology.cp.rank())
        local_index = np.full(runs.length, -1)
        local_index[layout.tokens] = np.arange(len(layout.tokens))
        local_sources = local_index[_sources(samples, runs)]
        slots = np.flatnonzero(local_sources >= 0)

        moved = functools.partial(to_device, device=topology.device)
        routing = None
        if router_metrics is not None:
            membership = np.zeros((len(runs.leaves), len(segments)), np.float32)
            for sequence, index in enumerate(runs.leaves):
                membership[sequence, [*prefixes_of(segments, index), index]] = 1
            shards = topology.tp.size() if topology.layout.sequence_parallel else 1
            routed = np.split(layout.segments, shards)[topology.tp.rank() % shards]
            routing = RoutedTokens(moved(routed), moved(membership), router_metrics)
        num_tokens = packed_length(samples, share_prompts=False) if topology.cp.rank() == 0 else 0
        ids = np.concatenate(runs.tokens, dtype=np.int64)
        return cls(
            samples=samples,
            tokens=moved(ids[layout.tokens]),
            attention=PackedAttention(
                layout,
                topology.device,
                topology.cp,
                cp_comm_type=topology.layout.cp_comm_type,
                transformer_engine=transformer_engine,
                in_image=ids < 0,
            ),
            routing=routing,
            sequences=Sequences.of([len(scored) for scored in targets[1:]], topology.device),
            weights=moved(np.concatenate(weights)),
            slots=moved(slots),
            sources=moved(local_sources[slots]),
            targets=moved(np.concatenate(targets)[slots]),
            num_tokens=moved(np.array(num_tokens, np.int32)),
            segments=segments[:-1],
            leaves=runs.leaves,
            images=_placed_images(samples, runs, layout.tokens if topology.cp.size() > 1 else None),
        )

    @property
    def completions(self) -> list[Completion]:
        return [completion for sample in self.samples for completion in sample.completions]

    def tensor(self, values: Any, dtype: torch.dtype = torch.float64) -> Tensor:
        return to_device(values, self.tokens.device, dtype)

    def token_values(self, name: str) -> Tensor:
        """[n] values that a trainer attached to the completions' tokens."""
        scored = [each.scored(name) for each in self.completions]
        return self.tensor(np.concatenate([np.zeros(0, np.float32), *scored]), torch.float32)

    def values(self, name: str) -> Tensor:
        """[sequences] scalars that a trainer attached to the completions."""
        return self.tensor([each.values[name] for each in self.completions])
