"""Cuts a pack into chunks of equal size, and orders them so that a wave of them can run at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swift_megatron.ops.packing import Segment
from swift_megatron.utils.transfer import to_device


class Wave(NamedTuple):
    """The chunks that have the same number of chunks before them in their sequences.

    Attributes:
        continued: How many of them, the first ones, hand their state to the next wave.
        parents: The place in the wave before of the chunk that each continues; None if that is its own place.
    """

    chunks: slice
    continued: int
    parents: Tensor | None


class Chunks:
    """A segment's last chunk is filled up with repeats of its last token.

    Attributes:
        real: [chunks, 1, size, 1] false at those repeats.
        first_segments: The segment of each chunk of the first wave.
        last_segments: The segment of each chunk that nothing continues, in the order of the chunks.
    """

    def __init__(self, segments: Sequence[Segment], size: int, device: torch.device) -> None:
        # Each chunk's first token, the end of its segment, that segment, and the chunk that it continues.
        found: list[tuple[int, int, int, int]] = []
        last_chunks: list[int] = []
        stop = 0
        for index, segment in enumerate(segments):
            parent = -1 if segment.prefix is None else last_chunks[segment.prefix]
            stop += segment.length
            for first in range(stop - segment.length, stop, size):
                found.append((first, stop, index, parent))
                parent = len(found) - 1
            last_chunks.append(parent)
        order, self.waves = _waves([parent for *_, parent in found], device)
        firsts, stops, owners, _ = np.array(found)[order].T
        tokens = firsts[:, None] + np.arange(size)
        real = tokens < stops[:, None]
        self.size, self.real = size, to_device(real[:, None, :, None], device)
        self.first_segments = owners[self.waves[0].chunks]
        self.last_segments = np.concatenate([owners[wave.chunks][wave.continued :] for wave in self.waves])
        self._tokens = to_device(np.minimum(tokens, stops[:, None] - 1), device)
        self._places = to_device(np.flatnonzero(real)[np.argsort(tokens[real])], device)
        self._indices: dict[int, tuple[Tensor, Tensor]] = {}

    def cut(self, values: Tensor) -> Tensor:
        """[chunks, heads, size, d] in fp32, from [t, heads, d]."""
        _, heads, depth = values.shape
        return values.flatten(0, 1).index_select(0, self._rows(heads)[0]).view(-1, heads, self.size, depth).float()

    def joined(self, chunked: Tensor, dtype: torch.dtype) -> Tensor:
        """The way back."""
        _, heads, _, depth = chunked.shape
        return chunked.flatten(0, 2).to(dtype).index_select(0, self._rows(heads)[1]).view(-1, heads, depth)

    def _rows(self, heads: int) -> tuple[Tensor, Tensor]:
        if heads not in self._indices:
            head, places = torch.arange(heads, device=self._tokens.device), self._places[:, None]
            cut = self._tokens[:, None] * heads + head[:, None]
            joined = (places // self.size * heads + head) * self.size + places % self.size
            self._indices[heads] = cut.flatten(), joined.flatten()
        return self._indices[heads]


def _waves(parents: list[int], device: torch.device) -> tuple[list[int], list[Wave]]:
    """The chunks in their new order, and its waves. A chunk comes after its parent, which is -1 if it has none."""
    children: list[list[int]] = [[] for _ in range(len(parents) + 1)]
    heights = [0] * (len(parents) + 1)
    for chunk in reversed(range(len(parents))):
        children[parents[chunk]].insert(0, chunk)
        heights[parents[chunk]] = max(heights[parents[chunk]], heights[chunk] + 1)
    order: list[int] = []
    waves: list[Wave] = []
    chunks = [-1]
    while following := [(child, place) for place, chunk in enumerate(chunks) for child in children[chunk]]:
        # With the longest sequences first, a wave in which nothing branches needs no copy of the states.
        following.sort(key=lambda pair: -heights[pair[0]])
        chunks, places = map(list, zip(*following, strict=True))
        branches = bool(waves) and places != list(range(len(places)))
        continued = sum(heights[chunk] > 0 for chunk in chunks)
        span = slice(len(order), len(order) + len(chunks))
        waves.append(Wave(span, continued, to_device(places, device) if branches else None))
        order += chunks
    return order, waves
