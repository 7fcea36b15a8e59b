"""Attention over a pack on a CPU, without masks or copies of shared keys.

Each span attends to its own tokens, and to each earlier run of keys apart. Partial outputs are merged by log-sum-exp.
Backward needs no merging: given the whole output and log-sum-exp, the kernel's gradients for the tiles add up.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The kernels behind `scaled_dot_product_attention`, which drops the log-sum-exp.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Tile(NamedTuple):
    """Queries that see all of a run of keys or, if `causal`, are those keys' own tokens."""

    queries: slice
    keys: slice
    causal: bool


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """[t, heads, ...] seen as [groups, heads of a group, t, ...]."""
    return tensor.unflatten(1, (groups, -1)).movedim(0, 2)


def _operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """Each head gets a view of its group's keys: the kernel's own grouping gives backward only one thread a group."""
    groups = key.shape[1]
    query = _by_group(query, groups)
    return query, *(_by_group(each, groups).expand(-1, query.shape[1], -1, -1) for each in (key, value))


@dataclass(frozen=True)
class TiledAttention:
    """Takes [t, heads, d] queries, and the whole pack's [keys, groups, d] keys and values.

    `apart` says that no query is in two tiles.
    """

    tiles: list[Tile]
    scale: float
    apart: bool = False

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexp = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        outputs, merged_lse = (_by_group(each, key.shape[1]) for each in (output, logsumexp))
        query, key, value = _operands(query, key, value)
        for rows, keys, causal in self.tiles:
            result, lse = _FORWARD(query[:, :, rows], key[:, :, keys], value[:, :, keys], 0.0, causal, scale=self.scale)
            if not (causal or self.apart):
                # Causal tiles come first, so these rows have a result already.
                share = (merged_lse[:, :, rows] - lse).sigmoid_()[..., None]
                result = result.float().lerp_(outputs[:, :, rows].float(), share)
                lse = torch.logaddexp(lse, merged_lse[:, :, rows])
            outputs[:, :, rows], merged_lse[:, :, rows] = result, lse
        return output, logsumexp

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        # In half precision this kernel takes up to four times as long.
        grad, *inputs, output, logsumexp = (each.float() for each in (grad, *saved))
        groups = inputs[1].shape[1]
        totals = [each.new_zeros(each.shape) for each in inputs]
        grad, output, logsumexp, grad_query, grad_key, grad_value = (
            _by_group(each, groups) for each in (grad, output, logsumexp, *totals)
        )
        query, key, value = _operands(*inputs)
        for rows, keys, causal in self.tiles:
            operands = query[:, :, rows], key[:, :, keys], value[:, :, keys], output[:, :, rows]
            own = _BACKWARD(grad[:, :, rows], *operands, logsumexp[:, :, rows], 0.0, causal, scale=self.scale)
            grad_query[:, :, rows].add_(own[0])
            grad_key[:, :, keys].add_(own[1].sum(1, keepdim=True))
            grad_value[:, :, keys].add_(own[2].sum(1, keepdim=True))
        return [total.to(saved[0].dtype) for total in totals]


@dataclass(frozen=True)
class TileKernel:
    """The same behind the interface of CUDA's kernels, where each span of queries has its own keys."""

    scale: float

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Iterable[tuple[slice, slice]], causal: bool
    ) -> tuple[Tensor, Tensor]:
        return self._tiled(spans, causal).forward(query, key, value)

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], spans: Iterable[tuple[slice, slice]], causal: bool
    ) -> list[Tensor]:
        return self._tiled(spans, causal).backward(grad, saved)

    def _tiled(self, spans: Iterable[tuple[slice, slice]], causal: bool) -> TiledAttention:
        return TiledAttention([Tile(rows, keys, causal) for rows, keys in spans], self.scale, apart=True)
