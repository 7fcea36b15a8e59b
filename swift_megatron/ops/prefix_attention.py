"""Attention over a pack on CUDA, in a few calls of a fused kernel that are merged by log-sum-exp.

In the first, each span attends causally to its own tokens. In the second, all the spans behind one prefix attend to it
together, so a prompt's keys are read once for its whole group. A deep tree spreads its prefixes over more such calls.
Under CP the first call needs no other rank's keys, and their exchange overlaps it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.ops.attention_kernels import AttentionKernel, Spans
from swift_megatron.ops.packing import Indices, PackLayout
from swift_megatron.parallel.collectives import all_gather_single, reduce_scatter_single
from swift_megatron.utils.compiled import compiled_on_cuda
from swift_megatron.utils.transfer import to_device


@dataclass(frozen=True)
class Part:
    """One more call of a kernel: the rows of some queries, none twice, and of their keys among all ranks' tokens."""

    spans: Spans
    queries: Tensor
    keys: Tensor
    causal: bool

    @classmethod
    def of(cls, blocks: Sequence[tuple[Indices, Indices]], device: torch.device, causal: bool = False) -> "Part":
        queries, keys = zip(*blocks, strict=True)
        spans = Spans(list(map(len, queries)), list(map(len, keys)), device)
        return cls(spans, to_device(np.concatenate(queries), device), to_device(np.concatenate(keys), device), causal)

    def merge(
        self, kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> None:
        keys, values = (each.index_select(0, self.keys) for each in (key, value))
        result = kernel.forward(query.index_select(0, self.queries), keys, values, self.spans, self.causal)
        _merge(output, logsumexp, self.queries, *result)

    def backward(self, kernel: AttentionKernel, grad: Tensor, saved: Sequence[Tensor], shared: Tensor) -> Tensor:
        """Its queries' gradient. Those of the keys and values are added to the fp32 [keys, 2, groups, d] `shared`."""
        query, key, value, output, logsumexp = saved
        its_grad, its_query, *results = (
            each.index_select(0, self.queries) for each in (grad, query, output, logsumexp)
        )
        keys = (each.index_select(0, self.keys) for each in (key, value))
        of_query, *of_keys = kernel.backward(its_grad, (its_query, *keys, *results), self.spans, self.causal)
        shared.index_add_(0, self.keys, torch.stack(of_keys, dim=1).float())
        return of_query


class PrefixSpans:
    """The spans of each call."""

    def __init__(self, layout: PackLayout, device: torch.device, cp_group: dist.ProcessGroup | None) -> None:
        """`cp_group` is None without CP."""
        self.cp_group = cp_group
        self.own = Spans(layout.query_lengths, layout.query_lengths, device)
        self.rounds = [Part.of(blocks, device) for blocks in layout.shared_prefixes()]


@compiled_on_cuda
def _merge(output: Tensor, logsumexp: Tensor, rows: Tensor, other: Tensor, other_logsumexp: Tensor) -> None:
    own_logsumexp = logsumexp.index_select(0, rows)
    share = (own_logsumexp - other_logsumexp).sigmoid()[..., None]
    output.index_copy_(0, rows, other.float().lerp(output.index_select(0, rows).float(), share).to(output.dtype))
    logsumexp.index_copy_(0, rows, torch.logaddexp(own_logsumexp, other_logsumexp))


@dataclass(frozen=True)
class PrefixAttention:
    """`later` are the parts of two-way attention."""

    pack: PrefixSpans
    kernel: AttentionKernel
    later: Sequence[Part] = ()

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        pack, kernel = self.pack, self.kernel
        all_keys, all_values, gathering = key, value, None
        if group := pack.cp_group:
            gathered = key.new_empty(group.size() * len(key), 2, *key.shape[1:])
            gathering = all_gather_single(gathered, torch.stack([key, value], dim=1), group=group, async_op=True)
            all_keys, all_values = gathered.unbind(1)
        output, logsumexp = kernel.forward(query, key, value, pack.own, True)
        if gathering:
            gathering.wait()
        for part in (*pack.rounds, *self.later):
            part.merge(kernel, query, all_keys, all_values, output, logsumexp)
        return output, logsumexp, all_keys, all_values

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> tuple[Tensor, ...]:
        query, key, value, output, logsumexp, all_keys, all_values = saved
        pack, kernel, group = self.pack, self.kernel, self.pack.cp_group
        shared = summing = None
        parts, from_parts = (*pack.rounds, *self.later), []
        if parts or group:
            # In fp32, because a system prompt's keys get a share from every prompt behind it.
            shared = key.new_zeros(len(all_keys), 2, *key.shape[1:], dtype=torch.float32)
            operands = query, all_keys, all_values, output, logsumexp
            from_parts = [part.backward(kernel, grad, operands, shared) for part in parts]
        if group and shared is not None:
            everyones, shared = shared.to(key.dtype), key.new_empty(len(key), *shared.shape[1:])
            summing = reduce_scatter_single(shared, everyones, group=group, async_op=True)
        own = query, key, value, output, logsumexp
        grad_query, grad_key, grad_value = kernel.backward(grad, own, pack.own, True)
        for part, of_query in zip(parts, from_parts, strict=True):
            grad_query.index_add_(0, part.queries, of_query)
        if summing:
            summing.wait()
        if shared is not None:
            grad_key, grad_value = grad_key.add_(shared[:, 0]), grad_value.add_(shared[:, 1])
        return grad_query, grad_key, grad_value
