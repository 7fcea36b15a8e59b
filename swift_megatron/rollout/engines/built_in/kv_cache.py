"""Stored keys and values."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from swift_megatron.cpu.allocator import use_small_pages
from swift_megatron.models.blocks.cache import KVSpec
from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.scheduler import Move

# Huge pages are faster, but make all of a cache resident.
_LARGEST_IN_HUGE_PAGES = 128 << 20
_ROLES = "keys", "values"


class SlotShape(NamedTuple):
    """The heads that a layer has on this rank, and the tokens that it keeps of a text."""

    heads: int
    length: int


class KVCache:
    """This rank's keys and values for `slots` texts of up to `length` tokens. A track is one head of one slot.

    Under a shorter sliding window a track is a ring: a token overwrites the one that has just left the window.

    Attributes:
        shapes: Of each layer that stores keys.
    """

    def __init__(self, model: ShardedModel, slots: int, length: int) -> None:
        self.slots, self.length, self.reached = slots, length, 0
        self.shapes: dict[int, SlotShape] = {}
        # Keys and values of one shape share a tensor, so that a move is one copy for all of them.
        alike: dict[tuple[int, int, int], list[tuple[int, str]]] = defaultdict(list)
        layers = (layer.layer_number - 1 for chunk in model.chunks for layer in chunk.decoder.layers)
        for index, spec in model.architecture.caches(layers).items():
            if isinstance(spec, KVSpec):
                shape = self.shapes[index] = SlotShape(spec.local_heads(model.topology.layout.tp), spec.kept(length))
                for role, width in zip(_ROLES, spec.widths, strict=True):
                    alike[shape.heads, shape.length, width].append((index, role))
        self._tensors: list[Tensor] = []
        self._tracks: dict[tuple[int, str], Tensor] = {}
        for sizes, names in alike.items():
            tensor = torch.empty(len(names), slots, *sizes, dtype=model.dtype, device=model.topology.device)
            if tensor.is_cpu and tensor.nbytes > _LARGEST_IN_HUGE_PAGES:
                use_small_pages(tensor.data_ptr(), tensor.nbytes)
            self._tensors.append(tensor)
            self._tracks |= zip(names, tensor.flatten(1, 2).unbind(), strict=True)
        self.nbytes = sum(tensor.nbytes for tensor in self._tensors)

    def clear(self) -> None:
        self.reached = 0

    def reach(self, length: int) -> None:
        """Make `length` positions readable: masked garbage could still be NaN. Untouched pages cost a CPU nothing."""
        if length > self.reached:
            for tensor in self._tensors:
                tensor[..., self.reached : length, :].zero_()
            self.reached = length

    def places(self, shape: SlotShape, slots: Tensor, positions: Tensor) -> Tensor:
        """Where `write` puts [n] tokens in the layers of one shape."""
        if shape.length < self.length:
            positions = positions % shape.length
        return (tracks(slots, shape.heads) * shape.length + positions[:, None]).flatten()

    def write(self, layer: int, places: Tensor, key: Tensor, value: Tensor) -> None:
        for role, new in zip(_ROLES, (key, value), strict=True):
            self._tracks[layer, role].flatten(0, 1).index_copy_(0, places, new.flatten(0, 1))

    def take(self, layer: int, places: Tensor) -> tuple[Tensor, Tensor]:
        """The [n, heads, d] keys and values that `write` put there."""
        heads = self.shapes[layer].heads
        keys, values = (self._tracks[layer, role].flatten(0, 1).index_select(0, places) for role in _ROLES)
        return keys.unflatten(0, (-1, heads)), values.unflatten(0, (-1, heads))

    def copy_all(self, smaller: "KVCache", length: int) -> None:
        """Take the first `length` positions of all its slots."""
        for name, theirs in smaller._tracks.items():
            self._tracks[name][: len(theirs), : min(length, theirs.shape[1])] = theirs[:, :length]

    def read(self, layer: int, slots: int, length: int) -> tuple[Tensor, Tensor]:
        """[tracks, up to length, d] keys and values of the first `slots` slots."""
        count = slots * self.shapes[layer].heads
        keys, values = (self._tracks[layer, role][:count, :length] for role in _ROLES)
        return keys, values

    def ages(self, layer: int, newest: Tensor, length: int) -> Tensor:
        """How far each token that `read` gives lies behind the [..., 1] position written last.

        Where the text has no token yet, that is further than its start.
        """
        kept = self.shapes[layer].length
        return (newest - torch.arange(min(length, kept), device=newest.device)) % kept

    def move(self, moves: Iterable[Move]) -> None:
        for (source, target, length), tensor in itertools.product(moves, self._tensors):
            tensor[:, target, :, :length] = tensor[:, source, :, :length]


def tracks(slots: Tensor, heads: int) -> Tensor:
    """[n, heads] tracks of [n] slots."""
    return slots[:, None] * heads + torch.arange(heads, device=slots.device)
