"""Causal attention over a pack, at the cost of each sequence's own squared length."""

import functools
import math
from typing import Any, Literal, Protocol

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from numpy.typing import NDArray
from torch import Tensor

from swift_megatron.cpu.attention import Tile, TiledAttention, TileKernel
from swift_megatron.ops.attention_function import FusedAttention, attend_with
from swift_megatron.ops.attention_kernels import Flash, FlashInWindow, MemoryEfficient, Spans, as_batch, for_each_head
from swift_megatron.ops.packing import Indices, PackLayout, lay_out
from swift_megatron.ops.plain_attention import PlainAttention, visible_keys
from swift_megatron.ops.prefix_attention import PrefixAttention, PrefixSpans
from swift_megatron.ops.recurrent.recurrence import PackedRecurrence, Recurrence
from swift_megatron.ops.two_way import LaterKeys, TwoWayAttention
from swift_megatron.parallel.head_exchange import heads_to_tokens, tokens_to_heads
from swift_megatron.utils.buckets import round_up
from swift_megatron.utils.transfer import to_device

# A masked span is cut into at least this many queries at a time, so that a narrow window does not mean many calls.
_FEWEST_MASKED_QUERIES = 256

Phase = Literal["prefill", "decode"] | None


class AttentionContext(Protocol):
    """What a forward pass needs to know about its tokens: a training pack, or a sampler's cache.

    Attributes:
        phase: Which pass of sampling this is; None in training.
    """

    positions: Tensor
    recurrence: Recurrence
    phase: Phase

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Keep the new tokens' keys and values for later steps of sampling, as `attend` does unless told `stored`."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layer: int,
        scale: float,
        window: int | None,
        dropout: float,
        *,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        stored: bool = False,
        two_way: bool = False,
    ) -> Tensor:
        """[t, heads, v] outputs for one layer's [t, heads, d] queries, [t, groups, d] keys and [t, groups, v] values.

        Args:
            sinks: [heads] logits that take a share of each query's softmax and add nothing to its output.
            softcap: Scaled scores are squashed by tanh to within this bound.
            stored: The cache of `layer` has these tokens already, as when a later layer shares its keys.
            two_way: An image's tokens also see its later tokens, whatever the window.
        """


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


def _with_own_heads(
    query: Tensor, key: Tensor, value: Tensor, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor, Tensor]:
    """The whole pack's operands for this rank's heads, in one exchange. Ranks that share a key head each get a copy."""
    ranks, groups = group.size(), key.shape[1]
    if groups % ranks:
        key, value = (for_each_head(each, math.lcm(groups, ranks)) for each in (key, value))
    by_rank = [each.unflatten(1, (ranks, -1)).flatten(2) for each in (query, key, value)]
    parts = tokens_to_heads(torch.cat(by_rank, dim=2), group)[:, 0].split([each.shape[2] for each in by_rank], dim=1)
    # Copies, or backward would keep the joined tensor as well.
    query, key, value = (
        part.unflatten(1, (-1, like.shape[2])).contiguous()
        for part, like in zip(parts, (query, key, value), strict=True)
    )
    return query, key, value


class _SpansWithKeys:
    """A layout in which each span gets a copy of all the keys that it sees."""

    def __init__(self, layout: PackLayout, device: torch.device) -> None:
        self.layout, self.spans = layout, Spans(layout.query_lengths, layout.key_lengths, device)
        self.keys = None if layout.keys is None else to_device(layout.keys, device)

    def select(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return (key, value) if self.keys is None else (key.index_select(0, self.keys), value.index_select(0, self.keys))


class PackedAttention:
    """Attributes:
    cp_group: None without CP.
    cp_comm_type: With `all_gather` each rank fetches the others' keys; with `a2a` ranks trade tokens for heads.
    in_image: For each token of the whole pack, whether it is an image's. None if none is.
    """

    phase: Phase = None

    def __init__(
        self,
        layout: PackLayout,
        device: torch.device,
        cp_group: dist.ProcessGroup | None = None,
        *,
        cp_comm_type: str = "all_gather",
        transformer_engine: bool = False,
        in_image: NDArray[np.bool_] | None = None,
    ) -> None:
        self.in_image = in_image if in_image is not None and in_image.any() else None
        self.layout, self.device, self.cp_comm_type = layout, device, cp_comm_type
        self.positions = to_device(layout.positions, device)
        self.cp_group = cp_group if cp_group is not None and cp_group.size() > 1 else None
        self.recurrence: Recurrence = PackedRecurrence(layout.pack, self.cp_group)
        self._transformer_engine = transformer_engine
        # Transformer Engine gives no log-sum-exp to merge by. Off these two generations it may store all scores.
        self._uses_engine = (
            transformer_engine and layout.keys is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
        )
        self._with_keys: dict[tuple[int | None, int | None], _SpansWithKeys] = {}
        self._masks: dict[tuple[int, int, int | None, bytes], Tensor] = {}

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Training keeps nothing."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layer: int,
        scale: float,
        window: int | None,
        dropout: float,
        *,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        stored: bool = False,
        two_way: bool = False,
    ) -> Tensor:
        if self.cp_group is not None and self.cp_comm_type == "a2a":
            own_heads = _with_own_heads(query, key, value, self.cp_group)
            sinks = None if sinks is None else sinks.chunk(self.cp_group.size())[self.cp_group.rank()]
            output = self._whole.attend(
                *own_heads, layer, scale, window, dropout, sinks=sinks, softcap=softcap, two_way=two_way
            )
            return heads_to_tokens(output, self.cp_group)
        if window is not None and self.layout.longest_sequence <= window:
            window = None
        later = self._later_keys if two_way else None
        depth, width = query.shape[2], value.shape[2]
        if depth == width:
            plain = window is None and sinks is None and softcap is None and later is None
            if plain and self._uses_engine and fused_kernel(query, dropout) == "flash":
                return self._engine(query, key, value, scale)
        elif depth > width:
            # Fused kernels take one head size, and zeros change neither the scores nor the other channels.
            value = F.pad(value, (0, depth - width))
        else:
            query, key = (F.pad(each, (0, width - depth)) for each in (query, key))
        output = self._attend(query, key, value, scale, window, dropout, sinks, softcap, later)
        return output[..., :width] if depth > width else output

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        dropout: float,
        sinks: Tensor | None,
        softcap: float | None,
        later: LaterKeys | None,
    ) -> Tensor:
        kernel = fused_kernel(query, dropout) if softcap is None else None
        if kernel and window is None:
            fused = Flash(scale) if kernel == "flash" else MemoryEfficient(scale)
            prefixes = PrefixAttention(self._prefixes, fused, later.parts if later else ())
            return attend_with(prefixes, query, key, value, sinks)
        if self.cp_group is not None:
            # The backward pass sums each key's gradient over the ranks that read it.
            key, value = gather_from_sequence_parallel_region(
                torch.stack([key, value], dim=1), tensor_parallel_output_grad=True, group=self.cp_group
            ).unbind(1)
        causal: FusedAttention
        if kernel == "flash" and window is not None:
            spans = self._spans_with_keys(window, None)
            causal = FlashInWindow(spans.spans, scale, window)
            if later:
                both_ways = TwoWayAttention(causal, later.parts, Flash(scale), spans.keys)
                return attend_with(both_ways, query, key, value, sinks)
            return attend_with(causal, query, *spans.select(key, value), sinks)
        if query.is_cpu and window is None and not dropout and softcap is None:
            causal = TiledAttention(self._tiles, scale)
            tiled = TwoWayAttention(causal, later.parts, TileKernel(scale)) if later else causal
            return attend_with(tiled, query, key, value, sinks)
        spans = self._spans_with_keys(window, window and max(window // 2, _FEWEST_MASKED_QUERIES))
        keys, values = (each.split(spans.layout.key_lengths) for each in spans.select(key, value))
        operands = zip(query.split(spans.layout.query_lengths), keys, values, strict=True)
        if later and (sinks is not None or softcap is not None):
            raise NotImplementedError("Two-way attention under a mask takes neither sinks nor capped scores.")
        if later:
            outputs, stop = [], 0
            for queries, own_keys, own_values in operands:
                stop += len(queries)
                if len(rest := later.after(stop - 1)):
                    rows = to_device(rest, self.device)
                    own_keys = torch.cat([own_keys, key.index_select(0, rows)])
                    own_values = torch.cat([own_values, value.index_select(0, rows)])
                ahead = later.ahead[stop - len(queries) : stop]
                outputs.append(
                    self._masked(queries, own_keys, own_values, scale, window, dropout, ahead if ahead.any() else None)
                )
        elif sinks is None and softcap is None:
            outputs = [self._masked(*each, scale, window, dropout) for each in operands]
        else:
            outputs = [PlainAttention(scale, window, dropout, softcap).attend(*each, sinks) for each in operands]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @functools.cached_property
    def _whole(self) -> "PackedAttention":
        return PackedAttention(
            lay_out(self.layout.pack), self.device, transformer_engine=self._transformer_engine, in_image=self.in_image
        )

    @functools.cached_property
    def _later_keys(self) -> LaterKeys | None:
        return None if self.in_image is None else LaterKeys(self.in_image, self.layout, self.device)

    @functools.cached_property
    def _prefixes(self) -> PrefixSpans:
        return PrefixSpans(self.layout, self.device, self.cp_group)

    @functools.cached_property
    def _tiles(self) -> list[Tile]:
        return self.layout.tiles()

    def _spans_with_keys(self, window: int | None, most_queries: int | None) -> _SpansWithKeys:
        if (window, most_queries) not in self._with_keys:
            layout = self.layout if window is None else self.layout.in_window(window, most_queries)
            self._with_keys[window, most_queries] = _SpansWithKeys(layout, self.device)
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
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        dropout: float,
        ahead: Indices | None = None,
    ) -> Tensor:
        """With `ahead`, each query also sees that many later keys, and the keys end with the last query's."""
        plain = ahead is None and len(query) == len(key) and (window is None or len(key) <= window)
        if query.is_cuda:
            key, value = (for_each_head(each, query.shape[1]) for each in (key, value))
        output = F.scaled_dot_product_attention(
            as_batch(query),
            as_batch(key),
            as_batch(value),
            attn_mask=None if plain else self._mask(query, len(key), window, ahead),
            is_causal=plain,
            dropout_p=dropout,
            scale=scale,
            enable_gqa=query.is_cpu,
        )
        return output[0].transpose(0, 1)

    def _mask(self, query: Tensor, keys: int, window: int | None, ahead: Indices | None) -> Tensor:
        """An additive mask, built once so that every layer saves the same tensor for backward."""
        name = (len(query), keys, window, b"" if ahead is None else ahead.tobytes())
        if name not in self._masks:
            visible = visible_keys(len(query), keys, window, query.device, ahead)
            # CUDA's kernel would copy a mask whose rows are not aligned.
            rows = (
                query.new_zeros(len(query), round_up(keys, 16))[:, :keys]
                if query.is_cuda
                else query.new_zeros(name[:2])
            )
            self._masks[name] = rows.masked_fill_(~visible, -torch.inf)
        return self._masks[name]
