"""The tensors behind a `PrefixCache`, and the copies between them and a decode batch's caches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.kv_cache import KVCache, SlotShape, tracks
from swift_megatron.rollout.engines.built_in.prefix_cache import Places, PrefixCache
from swift_megatron.rollout.engines.built_in.state_cache import StateCache
from swift_megatron.utils.transfer import to_device


class PrefixPool:
    """Each token is a text of its own in a `KVCache`, so a sliding window forgets none: a rewrite may go far back."""

    def __init__(self, model: ShardedModel) -> None:
        self.model = model
        self.kv, self.snapshots = KVCache(model, 1, 1), StateCache(model, 1)

    def fit(self, plan: PrefixCache) -> None:
        """Grow to hold all that has been planned."""
        if plan.pool_size > self.kv.slots:
            smaller, self.kv = self.kv, KVCache(self.model, min(2 * plan.pool_size, plan.most_tokens), 1)
            self.kv.copy_all(smaller, 1)
        if plan.snapshot_count > self.snapshots.slots:
            fewer = self.snapshots
            self.snapshots = StateCache(self.model, min(2 * plan.snapshot_count, plan.most_snapshots))
            self.snapshots.copy_all(fewer)

    def write(self, layer: int, places: Tensor, key: Tensor, value: Tensor) -> None:
        self.kv.write(layer, tracks(places, key.shape[1]).flatten(), key, value)

    def take(self, layer: int, places: Tensor) -> tuple[Tensor, Tensor]:
        """[n, heads, d] keys and values."""
        return self.kv.take(layer, tracks(places, self.kv.shapes[layer].heads).flatten())


class Run(NamedTuple):
    """The places in the pool of the tokens that a slot holds from position `first` on."""

    slot: int
    first: int
    places: Places


class Transfer:
    """Copies runs of tokens, a layer at a time. Of each, only what fits a layer's sliding window."""

    def __init__(self, pool: PrefixPool, cache: KVCache, runs: Sequence[Run]) -> None:
        self._pool, self._cache = pool, cache
        self._places: dict[SlotShape, tuple[Tensor, Tensor]] = {}
        runs = [run for run in runs if len(run.places)]
        cache.reach(max((run.first + len(run.places) for run in runs), default=0))
        for shape in set(cache.shapes.values()) if runs else ():
            tables = [
                np.stack([np.full_like(places, slot), first + np.arange(len(places)), places])[:, -shape.length :]
                for slot, first, places in runs
            ]
            slots, positions, in_pool = to_device(np.concatenate(tables, 1), pool.model.topology.device)
            self._places[shape] = in_pool, cache.places(shape, slots, positions)

    def from_pool(self, layer: int) -> None:
        if self._places:
            in_pool, in_cache = self._places[self._cache.shapes[layer]]
            self._cache.write(layer, in_cache, *self._pool.take(layer, in_pool))

    def to_pool(self) -> None:
        for layer, shape in self._cache.shapes.items() if self._places else ():
            in_pool, in_cache = self._places[shape]
            self._pool.write(layer, in_pool, *self._cache.take(layer, in_cache))
