"""torch's fused attention kernels for CUDA, called where they also give each query's log-sum-exp.

Tensors are [tokens, heads, d], and the log-sum-exp is [tokens, heads]. Backward takes an output and a log-sum-exp that
may cover more keys than it is given, and then returns those keys' share of the gradients.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.utils.transfer import to_device

aten = torch.ops.aten


class Spans:
    """Consecutive runs of queries, each with its own run of keys. None is empty."""

    def __init__(self, query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device) -> None:
        self._edges = [[0, *accumulate(lengths)] for lengths in (query_lengths, key_lengths)]
        # Two tensors, because cuDNN wants each aligned.
        self.bounds = [to_device(edges, device, torch.int32) for edges in self._edges]
        # Told of single queries, flash attention takes a path for decoding and lays its log-sum-exp out otherwise.
        self.longest = max(*query_lengths, 2), max(key_lengths)

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        for queries, keys in zip(*map(pairwise, self._edges), strict=True):
            yield slice(*queries), slice(*keys)


class AttentionKernel(Protocol):
    """`causal` is asked only of spans with as many keys as queries."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, causal: bool) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    def backward(self, grad: Tensor, saved: Sequence[Tensor], spans: Spans, causal: bool) -> Sequence[Tensor]:
        """The gradients of query, key and value, given those three, the output and the log-sum-exp."""


@dataclass
class Flash:
    """All spans in one launch. It needs half precision, and Ampere or later."""

    scale: float

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, causal: bool, **sides: int
    ) -> tuple[Tensor, Tensor]:
        # `varlen_attn` calls this too, but its arguments differ between versions of torch.
        output, logsumexp, *_ = aten._flash_attention_forward(
            query, key, value, *spans.bounds, *spans.longest, 0.0, causal, False, scale=self.scale, **sides
        )
        return output, logsumexp.t()

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], spans: Spans, causal: bool, **sides: int
    ) -> Sequence[Tensor]:
        *operands, logsumexp = saved
        # Only dropout would read the generator's state.
        rng_state = [grad.new_empty(2, dtype=torch.uint64)] * 2
        settings = *spans.bounds, *spans.longest, 0.0, causal, *rng_state
        return aten._flash_attention_backward(
            grad, *operands, logsumexp.t().contiguous(), *settings, scale=self.scale, **sides
        )


@dataclass
class FlashInWindow:
    """Each span has its own copy of the keys that it sees, and its last query is aligned with the last of them."""

    spans: Spans
    scale: float
    window: int

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return Flash(self.scale).forward(query, key, value, self.spans, False, **self._sides)

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor]:
        return Flash(self.scale).backward(grad, saved, self.spans, False, **self._sides)

    @property
    def _sides(self) -> dict[str, int]:
        return {"window_size_left": self.window - 1, "window_size_right": 0}


@dataclass
class MemoryEfficient:
    """A launch for each span, in any precision and on any card.

    It knows no grouped queries, so each head gets a copy of its keys. Asked for them, `scaled_dot_product_attention`
    would store every score instead.
    """

    scale: float
    # The kernel pads its log-sum-exp to a multiple of this many queries.
    _BLOCK_QUERIES = 32

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, causal: bool) -> tuple[Tensor, Tensor]:
        output, logsumexp = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        key, value = (for_each_head(each, query.shape[1]) for each in (key, value))
        for rows, keys in spans:
            operands = map(as_batch, (query[rows], key[keys], value[keys]))
            result, padded, *_ = aten._scaled_dot_product_efficient_attention(
                *operands, None, True, 0.0, causal, scale=self.scale
            )
            output[rows], logsumexp[rows] = result[0].transpose(0, 1), padded[0, :, : rows.stop - rows.start].t()
        return output, logsumexp

    def backward(self, grad: Tensor, saved: Sequence[Tensor], spans: Spans, causal: bool) -> Sequence[Tensor]:
        query, key, value, output, logsumexp = saved
        groups, no_seed = key.shape[1], torch.zeros((), dtype=torch.int64, device="cpu")
        key, value = (for_each_head(each, query.shape[1]) for each in (key, value))
        totals = [each.new_empty(each.shape) for each in (query, key, value)]
        for rows, keys in spans:
            own = logsumexp[rows].t()[None]
            padded = F.pad(own, (0, -own.shape[2] % self._BLOCK_QUERIES), value=torch.inf).contiguous()
            operands = map(as_batch, (grad[rows], query[rows], key[keys], value[keys]))
            rest = None, as_batch(output[rows]), padded, no_seed, no_seed, 0.0, [True] * 3 + [False], causal
            results = aten._scaled_dot_product_efficient_attention_backward(*operands, *rest, scale=self.scale)
            for total, places, result in zip(totals, (rows, keys, keys), results[:3], strict=True):
                total[places] = result[0].transpose(0, 1)
        return totals[0], *(each.unflatten(1, (groups, -1)).sum(2) for each in totals[1:])


def as_batch(tokens: Tensor) -> Tensor:
    """[t, heads, d] seen as [1, heads, t, d]."""
    return tokens[None].transpose(1, 2)


def for_each_head(keys: Tensor, heads: int) -> Tensor:
    """[t, groups, d] keys or values as [t, heads, d]."""
    return keys[:, :, None].expand(-1, -1, heads // keys.shape[1], -1).flatten(1, 2).contiguous()
