"""The prefill of turns. It computes what the prefix cache lacks, and fills the decode caches from that cache."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from swift_megatron.ops.attention import Phase, fused_kernel
from swift_megatron.ops.attention_kernels import Flash, FlashInWindow, Spans
from swift_megatron.ops.packing import Indices, Segment, lay_out
from swift_megatron.ops.plain_attention import PlainAttention, visible_keys
from swift_megatron.ops.recurrent.recurrence import PackedRecurrence, Recurrence
from swift_megatron.ops.two_way import LaterKeys
from swift_megatron.rollout.engines.built_in.cache import Cache
from swift_megatron.rollout.engines.built_in.passes import PrefillPass
from swift_megatron.rollout.engines.built_in.prefix_cache import Reading, Span
from swift_megatron.rollout.engines.built_in.prefix_pool import PrefixPool, Run, Transfer
from swift_megatron.rollout.engines.built_in.state_cache import StateCache
from swift_megatron.rollout.engines.built_in.turn_scheduler import TurnPrefill
from swift_megatron.utils.transfer import to_device

# Queries that share one mask.
_MASKED_QUERIES = 512


@dataclass(eq=False)
class TurnPrefillPass(PrefillPass):
    prefill: TurnPrefill
    _: KW_ONLY
    completions: Cache
    pool: PrefixPool

    def _attention(self, padding: int, in_image: NDArray[np.bool_]) -> "ResumedAttention":
        prefill, device = self.prefill, self.model.topology.device
        slots, rows = {}, []
        for row, completion, reading in zip(prefill.rows, prefill.completions, prefill.readings, strict=True):
            shared = len(completion.share.request.prompt)
            rows.append(Run(row, 0, reading.places[shared:]))
            if completion.share in prefill.slots:
                slots[completion.share] = Run(prefill.slots[completion.share], 0, reading.places[:shared])
        fills = [
            Transfer(self.pool, self.prompts.kv, [*slots.values()]),
            Transfer(self.pool, self.completions.kv, rows),
        ]
        attention = ResumedAttention(self.pool, prefill.readings, padding, fills, device, in_image)
        attention.recurrence = ResumedRecurrence(self.pool.snapshots, self.completions.states, prefill, device)
        return attention

    def _readers(self) -> list[int]:
        return [1] * len(self.prefill.completions)


class ResumedAttention:
    """Each prompt's new tokens attend to its keys in the pool, among them those that this pass has just added."""

    # As in decoding, earlier tokens exist only in the form that is cached.
    phase: Phase = "decode"
    recurrence: Recurrence

    def __init__(
        self,
        pool: PrefixPool,
        readings: list[Reading],
        padding: int,
        fills: list[Transfer],
        device: torch.device,
        in_image: NDArray[np.bool_],
    ) -> None:
        self._pool, self._readings, self._padding, self._fills = pool, readings, padding, fills
        positions = np.concatenate([np.arange(each.start, len(each.tokens)) for each in readings])
        self.positions = to_device(np.pad(positions, (0, padding)), device)
        self._lengths = [each.computed for each in readings]
        is_new = positions >= np.repeat([each.known for each in readings], self._lengths)
        self._new_rows = to_device(np.flatnonzero(is_new), device)
        self._new_places = to_device(np.concatenate([each.places[each.known :] for each in readings]), device)
        self._visible: dict[int | None, tuple[Tensor, list[int]]] = {}
        self._in_image = in_image[: len(positions)]

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        self._pool.write(layer, self._new_places, *(each.index_select(0, self._new_rows) for each in (key, value)))
        for fill in self._fills:
            fill.from_pool(layer)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layer: int,
        scale: float,
        window: int | None,
        dropout: float,
        *,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        stored: bool = False,
        two_way: bool = False,
    ) -> Tensor:
        if not stored:
            self.store(layer, key, value)
        places, key_lengths = self._keys_in(window)
        query, width = query[: sum(self._lengths)].contiguous(), value.shape[2]
        is_plain, later = sinks is None and softcap is None, self._later_keys if two_way else None
        if is_plain and width == query.shape[2] and fused_kernel(query, dropout) == "flash":
            flash = FlashInWindow(Spans(self._lengths, key_lengths, query.device), scale, window or max(key_lengths))
            output, logsumexp = flash.forward(query, *self._pool.take(layer, places))
            for part in later.parts if later else ():
                part.merge(Flash(scale), query, key, value, output, logsumexp)
        else:
            keys = (self._pool.take(layer, each) for each in places.split(key_lengths))
            prompts = ((own, *its_keys) for own, its_keys in zip(query.split(self._lengths), keys, strict=True))
            if is_plain:
                ahead = np.split(
                    later.ahead if later else np.zeros(len(query), np.int64), np.cumsum(self._lengths[:-1], dtype=int)
                )
                outputs = [_attend_masked(*each, scale, window, own) for each, own in zip(prompts, ahead, strict=True)]
            elif later:
                raise NotImplementedError("Two-way attention under a mask takes neither sinks nor capped scores.")
            else:
                outputs = [PlainAttention(scale, window, dropout, softcap).attend(*each, sinks) for each in prompts]
            output = torch.cat(outputs)
        return F.pad(output, (0, 0, 0, 0, 0, self._padding))

    @functools.cached_property
    def _later_keys(self) -> LaterKeys | None:
        """A pass computes each prompt to its end, so the rest of an image is always in it."""
        if not self._in_image.any():
            return None
        return LaterKeys(self._in_image, lay_out([Segment(each) for each in self._lengths]), self.positions.device)

    def _keys_in(self, window: int | None) -> tuple[Tensor, list[int]]:
        """The places of the keys that each prompt's new tokens see, and their numbers."""
        if window not in self._visible:
            seen = [each.places[max(0, each.start - window + 1) if window else 0 :] for each in self._readings]
            self._visible[window] = to_device(np.concatenate(seen), self.positions.device), list(map(len, seen))
        return self._visible[window]


def _attend_masked(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, ahead: Indices
) -> Tensor:
    """The last query is aligned with the last key. `ahead` counts the later keys that each query sees."""
    width, depth = value.shape[2], max(key.shape[2], value.shape[2])
    if key.shape[2] != width:
        # Fused kernels take one head size, and zeros change neither the scores nor the other channels.
        query, key, value = (F.pad(each, (0, depth - each.shape[2])) for each in (query, key, value))
    # As [groups, heads of a group, t, d], each head has a view of its group's keys rather than a copy.
    query = query.unflatten(1, (key.shape[1], -1)).movedim(0, 2)
    key, value = (each.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for each in (key, value))
    outputs, stop = [], key.shape[2] - query.shape[2]
    for index, chunk in enumerate(query.split(_MASKED_QUERIES, 2)):
        start, stop = max(0, stop - window + 1) if window else 0, stop + chunk.shape[2]
        own = ahead[index * _MASKED_QUERIES :][: chunk.shape[2]]
        end = stop + int(own[-1])
        mask = visible_keys(chunk.shape[2], end - start, window, query.device, own if own.any() else None)
        seen = key[:, :, start:end], value[:, :, start:end]
        output = F.scaled_dot_product_attention(chunk, *seen, attn_mask=mask, scale=scale)
        outputs.append(output.movedim(2, 0).flatten(1, 2)[..., :width])
    return torch.cat(outputs)


class _Placed(NamedTuple):
    """A span, its first token in the pass, and its turn's row."""

    span: Span
    first: int
    row: int


class _Level:
    """Spans that can run together, because none starts from a snapshot that another takes."""

    def __init__(self, members: Sequence[_Placed], device: torch.device) -> None:
        def on_device(values: Sequence[int]) -> Tensor:
            return to_device(np.array(values, np.int64), device)

        spans = [member.span for member in members]
        self.recurrence = PackedRecurrence([Segment(span.length) for span in spans])
        self.tokens = on_device([first + at for span, first, _ in members for at in range(span.length)])
        self._sources = on_device([span.source or 0 for span in spans])
        self._fresh = on_device([at for at, span in enumerate(spans) if span.source is None])
        snapshots = {at: span.target for at, span in enumerate(spans) if span.target is not None}
        rows = {at: member.row for at, member in enumerate(members) if at not in snapshots}
        self.to_snapshots, self.to_rows = (
            (on_device([*each]), on_device([*each.values()])) for each in (snapshots, rows)
        )

    def initial(self, snapshots: Tensor) -> Tensor:
        return snapshots.index_select(0, self._sources).index_fill_(0, self._fresh, 0)


class ResumedRecurrence:
    """Reads each prompt from its snapshot on, takes new snapshots, and leaves the final state in the turn's row."""

    def __init__(self, snapshots: StateCache, rows: StateCache, prefill: TurnPrefill, device: torch.device) -> None:
        self._snapshots, self._rows = snapshots, rows
        levels: dict[int, list[_Placed]] = defaultdict(list)
        taken_at: dict[int | None, int] = {}
        first = 0
        for row, reading in zip(prefill.rows, prefill.readings, strict=True):
            for span in reading.spans:
                level = taken_at.get(span.source, -1) + 1
                levels[level].append(_Placed(span, first, row))
                first += span.length
                if span.target is not None:
                    taken_at[span.target] = level
        self._levels = [_Level(levels[level], device) for level in sorted(levels)] if rows.layers else []

    def mix(self, inputs: Tensor, weight: Tensor, gates: Tensor, key_dim: int, layer: int) -> Tensor:
        snapshots, rows = self._snapshots.layers[layer], self._rows.layers[layer]
        mixed = inputs.new_zeros(len(inputs), gates.shape[1], rows[1].shape[-1])
        for level in self._levels:
            own, own_gates = (each.index_select(0, level.tokens) for each in (inputs, gates))
            initial = level.initial(snapshots[0]), level.initial(snapshots[1])
            output, *finals = level.recurrence.mix_and_keep(own, weight, own_gates, key_dim, initial)
            mixed.index_copy_(0, level.tokens, output)
            for caches, (spans, targets) in (snapshots, level.to_snapshots), (rows, level.to_rows):
                for cache, final in zip(caches, finals, strict=True):
                    cache.index_copy_(0, targets, final.index_select(0, spans))
        return mixed
