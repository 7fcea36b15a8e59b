"""Attention in which the tokens of an image also see its later tokens, as Gemma's do.

Those keys are one more part, merged with causal attention by log-sum-exp. Read backwards and shifted by one token they
are a causal span themselves, so a fused kernel takes them without a mask. A sliding window hides none of them.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swift_megatron.ops.attention_function import FusedAttention
from swift_megatron.ops.attention_kernels import AttentionKernel
from swift_megatron.ops.packing import Indices, PackLayout, Segment, gathered_rows
from swift_megatron.ops.prefix_attention import Part


def tokens_ahead(in_image: NDArray[np.bool_], pack: Sequence[Segment]) -> Indices:
    """How many later tokens each token of a pack sees. As in transformers, an image is an unbroken run of its ids."""
    ahead, start = np.zeros(len(in_image), np.int64), 0
    ends_in_image: list[bool] = []
    for segment in pack:
        own = in_image[start : start + segment.length]
        follows_image = segment.prefix is not None and ends_in_image[segment.prefix]
        if follows_image and own[:1].any():
            raise ValueError("A shared prefix ends inside an image, whose tokens must all see each other.")
        for first, stop in np.flatnonzero(np.diff(own, prepend=False, append=False)).reshape(-1, 2) + start:
            ahead[first:stop] = np.arange(stop - first)[::-1]
        ends_in_image.append(bool(own[-1]) if len(own) else follows_image)
        start += segment.length
    return ahead


class LaterKeys:
    """The later tokens that this rank's queries see.

    Attributes:
        ahead: [t] how many each query sees.
    """

    def __init__(self, in_image: NDArray[np.bool_], layout: PackLayout, device: torch.device) -> None:
        self._tokens, self._device = layout.tokens, device
        self._rows = gathered_rows(len(in_image), len(in_image) // len(layout.tokens))
        self.ahead = tokens_ahead(in_image, layout.pack)[layout.tokens]

    def after(self, query: int) -> Indices:
        """The rows, among all ranks' tokens, of those that one query sees."""
        return self._rows[self._tokens[query] + 1 :][: self.ahead[query]]

    @functools.cached_property
    def parts(self) -> list[Part]:
        """A causal part and, where CP has cut an image, one for the rest of it."""
        near, far = [], []
        for queries in self._runs():
            keys = self.after(queries[0])
            near.append((queries[::-1], keys[: len(queries)][::-1]))
            if len(keys) > len(queries):
                far.append((queries, keys[len(queries) :]))
        return [Part.of(blocks, self._device, causal) for blocks, causal in ((near, True), (far, False)) if blocks]

    def _runs(self) -> Iterator[Indices]:
        """Queries that see ahead, and follow each other in one image."""
        queries = np.flatnonzero(self.ahead)
        starts = np.flatnonzero(np.diff(self._tokens[queries], prepend=-2) != 1)
        return (queries[start:stop] for start, stop in pairwise([*starts, len(queries)]))


@dataclass(frozen=True)
class TwoWayAttention:
    """Adds the later keys to `causal`. It takes all ranks' keys and values, and gives `causal` the rows `selected`."""

    causal: FusedAttention
    parts: Sequence[Part]
    kernel: AttentionKernel
    selected: Tensor | None = None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexp = self.causal.forward(query, *self._select(key, value))
        for part in self.parts:
            part.merge(self.kernel, query, key, value, output, logsumexp)
        return output, logsumexp

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> tuple[Tensor, ...]:
        query, key, value, *results = saved
        grad_query, *of_keys = self.causal.backward(grad, (query, *self._select(key, value), *results))
        shared = torch.stack(of_keys, dim=1).float()
        if self.selected is not None:
            shared = shared.new_zeros(len(key), *shared.shape[1:]).index_add_(0, self.selected, shared)
        for part in self.parts:
            grad_query.index_add_(0, part.queries, part.backward(self.kernel, grad, saved, shared))
        return grad_query, *shared.to(key.dtype).unbind(1)

    def _select(self, key: Tensor, value: Tensor) -> list[Tensor]:
        return [each if self.selected is None else each.index_select(0, self.selected) for each in (key, value)]
