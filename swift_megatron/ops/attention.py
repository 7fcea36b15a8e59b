"""Causal attention over a pack, at the cost of each sequence's own squared length."""

import functools
from typing import Any, Literal, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from swift_megatron.cpu.attention import Tile, attend_in_tiles
from swift_megatron.ops.attention_kernels import Flash, MemoryEfficient, Spans, as_batch, for_each_head
from swift_megatron.ops.packing import PackLayout
from swift_megatron.ops.prefix_attention import PrefixAttention
from swift_megatron.utils.buckets import round_up
from swift_megatron.utils.transfer import to_device

# A masked span is cut into at least this many queries at a time, so that a narrow window does not mean many calls.
_FEWEST_MASKED_QUERIES = 256


class AttentionContext(Protocol):
    """What a forward pass needs to know about its tokens: a training pack, or a sampler's cache."""

    positions: Tensor

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None, dropout: float
    ) -> Tensor:
        """[t, heads, d] outputs for [t, heads, d] queries and [t, groups, d] new keys and values of one layer."""


def fused_kernel(query: Tensor, dropout: float) -> Literal["flash", "memory_efficient"] | None:
    """The CUDA kernel that can take these queries."""
    depth = query.shape[-1]
    if not query.is_cuda or dropout or depth % 8:
        return None
    flash = query.dtype.itemsize == 2 and depth <= 256 and torch.cuda.get_device_capability(query.device) >= (8, 0)
    return "flash" if flash else "memory_efficient"


@functools.cache
def _engine_attention(heads: int, groups: int, depth: int, scale: float) -> Any:
    """It has no weights and stays outside the model, so checkpoints are the same without it."""
    from transformer_engine.pytorch import DotProductAttention

    return DotProductAttention(
        heads,
        depth,
        num_gqa_groups=groups,
        softmax_scale=scale,
        qkv_format="thd",
        attn_mask_type="padding_causal_bottom_right",
        attention_type="cross",
    )


class _SpansWithKeys:
    """A layout in which each span gets a copy of all the keys that it sees."""

    def __init__(self, layout: PackLayout, device: torch.device) -> None:
        self.layout, self.spans = layout, Spans(layout.query_lengths, layout.key_lengths, device)
        self._keys = None if layout.keys is None else to_device(layout.keys, device)

    def select(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return (
            (key, value) if self._keys is None else (key.index_select(0, self._keys), value.index_select(0, self._keys))
        )


class PackedAttention:
    def __init__(
        self,
        layout: PackLayout,
        device: torch.device,
        cp_group: dist.ProcessGroup | None = None,
        *,
        transformer_engine: bool = False,
    ) -> None:
        self.layout, self._device = layout, device
        self.positions = to_device(layout.positions, device)
        self._cp_group = cp_group if cp_group is not None and cp_group.size() > 1 else None
        # Transformer Engine gives no log-sum-exp to merge by. Off these two generations it may store all scores.
        self._uses_engine = (
            transformer_engine and layout.keys is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
        )
        self._with_keys: dict[tuple[int | None, int | None], _SpansWithKeys] = {}
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None, dropout: float
    ) -> Tensor:
        kernel = fused_kernel(query, dropout)
        if window is not None and self.layout.longest_sequence <= window:
            window = None
        if kernel == "flash" and window is None and self._uses_engine:
            return self._engine(query, key, value, scale)
        if kernel and window is None:
            return self._prefixes.attend(
                query, key, value, Flash(scale) if kernel == "flash" else MemoryEfficient(scale)
            )
        if self._cp_group is not None:
            # The backward pass sums each key's gradient over the ranks that read it.
            key, value = gather_from_sequence_parallel_region(
                torch.stack([key, value], dim=1), tensor_parallel_output_grad=True, group=self._cp_group
            ).unbind(1)
        if kernel == "flash" and window is not None:
            spans = self._spans_with_keys(window, None)
            return Flash(scale).in_window(query, *spans.select(key, value), spans.spans, window)
        if query.is_cpu and window is None and not dropout:
            return attend_in_tiles(query, key, value, self._tiles, scale)
        spans = self._spans_with_keys(window, window and max(window // 2, _FEWEST_MASKED_QUERIES))
        keys, values = (each.split(spans.layout.key_lengths) for each in spans.select(key, value))
        operands = zip(query.split(spans.layout.query_lengths), keys, values, strict=True)
        outputs = [self._masked(*each, scale, window, dropout) for each in operands]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @functools.cached_property
    def _prefixes(self) -> PrefixAttention:
        return PrefixAttention(self.layout, self._device, self._cp_group)

    @functools.cached_property
    def _tiles(self) -> list[Tile]:
        return self.layout.tiles()

    def _spans_with_keys(self, window: int | None, most_queries: int | None) -> _SpansWithKeys:
        if (window, most_queries) not in self._with_keys:
            layout = self.layout if window is None else self.layout.in_window(window, most_queries)
            self._with_keys[window, most_queries] = _SpansWithKeys(layout, self._device)
        return self._with_keys[window, most_queries]

    def _engine(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        from transformer_engine.pytorch import autocast

        spans = self._prefixes.own
        # cuDNN builds a plan for each longest length; Transformer Engine rounds its own likewise.
        longest = round_up(spans.longest[0], 64)
        # All layers call one module, which must therefore keep no FP8 history.
        with autocast(enabled=False):
            output = _engine_attention(query.shape[1], key.shape[1], key.shape[2], scale)(
                query.contiguous(),
                key.contiguous(),
                value.contiguous(),
                cu_seqlens_q=spans.bounds[0],
                cu_seqlens_kv=spans.bounds[1],
                max_seqlen_q=longest,
                max_seqlen_kv=longest,
            )
        return output.view(query.shape)

    def _masked(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, dropout: float
    ) -> Tensor:
        plain = len(query) == len(key) and (window is None or len(key) <= window)
        if query.is_cuda:
            key, value = (for_each_head(each, query.shape[1]) for each in (key, value))
        output = F.scaled_dot_product_attention(
            as_batch(query),
            as_batch(key),
            as_batch(value),
            attn_mask=None if plain else self._mask(query, len(key), window),
            is_causal=plain,
            dropout_p=dropout,
            scale=scale,
            enable_gqa=query.is_cpu,
        )
        return output[0].transpose(0, 1)

    def _mask(self, query: Tensor, keys: int, window: int | None) -> Tensor:
        """An additive mask, built once so that every layer saves the same tensor for backward."""
        name = (len(query), keys, window)
        if name not in self._masks:
            visible = torch.ones(len(query), keys, dtype=torch.bool, device=query.device).tril(keys - len(query))
            if window is not None:
                visible = visible.triu(keys - len(query) - window + 1)
            # CUDA's kernel would copy a mask whose rows are not aligned.
            rows = (
                query.new_zeros(len(query), round_up(keys, 16))[:, :keys]
                if query.is_cuda
                else query.new_zeros(name[:2])
            )
            self._masks[name] = rows.masked_fill_(~visible, -torch.inf)
        return self._masks[name]
