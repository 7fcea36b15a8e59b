"""Stored keys and values."""

from collections.abc import Iterable

import torch
from torch import Tensor

from swift_megatron.cpu.allocator import use_small_pages
from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.scheduler import Move

# Huge pages are faster, but make all of a cache resident.
_LARGEST_IN_HUGE_PAGES = 128 << 20


class KVCache:
    """This rank's keys and values for `slots` texts of up to `length` tokens. A track is one head of one slot."""

    def __init__(self, model: ShardedModel, slots: int, length: int) -> None:
        layers = [layer.layer_number - 1 for chunk in model.chunks for layer in chunk.decoder.layers]
        self.heads = model.architecture.num_query_groups // model.topology.layout.tp
        self.length = length
        shape = (len(layers), 2, slots, self.heads, length, model.architecture.head_dim)
        self._whole = torch.empty(shape, dtype=model.dtype, device=model.topology.device)
        self.nbytes = self._whole.nbytes
        if self._whole.is_cpu and self.nbytes > _LARGEST_IN_HUGE_PAGES:
            use_small_pages(self._whole.data_ptr(), self.nbytes)
        self._layers = {layer: pair.flatten(1, 2).unbind() for layer, pair in zip(layers, self._whole, strict=True)}
        self._reached = 0

    def clear(self) -> None:
        self._reached = 0

    def reach(self, length: int) -> None:
        """Make `length` positions readable: masked garbage could still be NaN. Untouched pages cost a CPU nothing."""
        if length > self._reached:
            self._whole[..., self._reached : length, :].zero_()
            self._reached = length

    def tracks(self, slots: Tensor) -> Tensor:
        """[n, heads] tracks of [n] slots."""
        return slots[:, None] * self.heads + torch.arange(self.heads, device=slots.device)

    def places(self, slots: Tensor, positions: Tensor) -> Tensor:
        return (self.tracks(slots) * self.length + positions[:, None]).flatten()

    def write(self, layer: int, places: Tensor, key: Tensor, value: Tensor) -> None:
        for stored, new in zip(self._layers[layer], (key, value), strict=True):
            stored.flatten(0, 1).index_copy_(0, places, new.flatten(0, 1))

    def read(self, layer: int, slots: int, length: int) -> tuple[Tensor, Tensor]:
        """[tracks, length, d] keys and values of the first `slots` slots."""
        keys, values = self._layers[layer]
        return keys[: slots * self.heads, :length], values[: slots * self.heads, :length]

    def move(self, moves: Iterable[Move]) -> None:
        for source, target, length in moves:
            self._whole[:, :, target, :, :length] = self._whole[:, :, source, :, :length]
