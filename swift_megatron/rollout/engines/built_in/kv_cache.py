"""Stored keys and values."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from swift_megatron.cpu.allocator import use_small_pages
from swift_megatron.models.blocks.cache import KVSpec
from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.scheduler import Move

# Huge pages are faster, but make all of a cache resident.
_LARGEST_IN_HUGE_PAGES = 128 << 20


class KVCache:
    """This rank's keys and values for `slots` texts of up to `length` tokens. A track is one head of one slot.

    Attributes:
        heads: The key-value heads that each layer has on this rank.
    """

    def __init__(self, model: ShardedModel, slots: int, length: int) -> None:
        # Layers of one shape share a tensor, so that a move is one copy for all of them.
        alike: dict[KVSpec, list[int]] = defaultdict(list)
        for index in (layer.layer_number - 1 for chunk in model.chunks for layer in chunk.decoder.layers):
            if spec := model.architecture.layers[index].cache():
                alike[spec._replace(heads=spec.heads // model.topology.layout.tp)].append(index)
        self.length, self._reached = length, 0
        self.heads = {layer: spec.heads for spec, layers in alike.items() for layer in layers}
        self._tensors: list[Tensor] = []
        self._layers: dict[int, tuple[Tensor, ...]] = {}
        for spec, layers in alike.items():
            shape = (len(layers), 2, slots, spec.heads, length, spec.head_dim)
            tensor = torch.empty(shape, dtype=model.dtype, device=model.topology.device)
            if tensor.is_cpu and tensor.nbytes > _LARGEST_IN_HUGE_PAGES:
                use_small_pages(tensor.data_ptr(), tensor.nbytes)
            self._tensors.append(tensor)
            self._layers |= {layer: pair.flatten(1, 2).unbind() for layer, pair in zip(layers, tensor, strict=True)}
        self.nbytes = sum(tensor.nbytes for tensor in self._tensors)

    def clear(self) -> None:
        self._reached = 0

    def reach(self, length: int) -> None:
        """Make `length` positions readable: masked garbage could still be NaN. Untouched pages cost a CPU nothing."""
        if length > self._reached:
            for tensor in self._tensors:
                tensor[..., self._reached : length, :].zero_()
            self._reached = length

    def places(self, slots: Tensor, positions: Tensor) -> dict[int, Tensor]:
        """Where `write` puts [n] tokens, for each number of heads that a layer has."""
        counts = set(self.heads.values())
        return {heads: (tracks(slots, heads) * self.length + positions[:, None]).flatten() for heads in counts}

    def write(self, layer: int, places: dict[int, Tensor], key: Tensor, value: Tensor) -> None:
        for stored, new in zip(self._layers[layer], (key, value), strict=True):
            stored.flatten(0, 1).index_copy_(0, places[self.heads[layer]], new.flatten(0, 1))

    def read(self, layer: int, slots: int, length: int) -> tuple[Tensor, Tensor]:
        """[tracks, length, d] keys and values of the first `slots` slots."""
        (keys, values), count = self._layers[layer], slots * self.heads[layer]
        return keys[:count, :length], values[:count, :length]

    def move(self, moves: Iterable[Move]) -> None:
        for (source, target, length), tensor in itertools.product(moves, self._tensors):
            tensor[:, :, target, :, :length] = tensor[:, :, source, :, :length]


def tracks(slots: Tensor, heads: int) -> Tensor:
    """[n, heads] tracks of [n] slots."""
    return slots[:, None] * heads + torch.arange(heads, device=slots.device)
