"""Causal attention over a pack, at the cost of each sequence's own squared length."""

import functools
from itertools import accumulate
from typing import Any, Literal, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from swift_megatron.ops.cpu_attention import attend_in_parts
from swift_megatron.ops.packing import PackLayout
from swift_megatron.transfer import to_device


class AttentionContext(Protocol):
    """What a forward pass needs to know about its tokens: a training pack, or a sampler's cache."""

    positions: Tensor

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, dropout: float
    ) -> Tensor:
        """[t, heads, d] outputs for [t, heads, d] queries and [t, groups, d] new keys and values of one layer."""


def uses_flash(device: torch.device, dtype: torch.dtype, dropout: float) -> bool:
    """Whether one variable-length flash kernel can serve the whole pack. It needs Ampere and half precision."""
    return (
        device.type == "cuda"
        and dtype in (torch.float16, torch.bfloat16)
        and not dropout
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def choose_kernel(
    device: torch.device, dtype: torch.dtype, dropout: float, window: int | None, transformer_engine: bool
) -> Literal["spans", "flash", "transformer_engine"]:
    if not uses_flash(device, dtype, dropout):
        return "spans"
    # cuDNN's packed kernel is sure only here. Without it Transformer Engine pads the pack and stores all scores.
    fused = window is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return "transformer_engine" if transformer_engine and fused else "flash"


@functools.cache
def _engine_attention(heads: int, groups: int, depth: int) -> Any:
    """It has no weights and stays outside the model, so checkpoints are the same without it."""
    from transformer_engine.pytorch import DotProductAttention

    return DotProductAttention(
        heads,
        depth,
        num_gqa_groups=groups,
        qkv_format="thd",
        attn_mask_type="padding_causal_bottom_right",
        attention_type="cross",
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
        self.layout, self._transformer_engine = layout, transformer_engine
        self.positions = to_device(layout.positions, device)
        self._keys = None if layout.keys is None else to_device(layout.keys, device)
        self._cp_group = cp_group
        self._parts = layout.parts() if device.type == "cpu" else []
        bounds = [[0, *accumulate(lengths)] for lengths in (layout.query_lengths, layout.key_lengths)]
        # Two tensors, because cuDNN wants each aligned.
        self._bounds = [to_device(each, device, torch.int32) for each in bounds]
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, dropout: float
    ) -> Tensor:
        if self._cp_group is not None and self._cp_group.size() > 1:
            # The backward pass sums each key's gradient over the ranks that read it.
            key, value = gather_from_sequence_parallel_region(
                torch.stack([key, value], dim=1), tensor_parallel_output_grad=True, group=self._cp_group
            ).unbind(1)
        if self._parts and not dropout and (window is None or max(self.layout.key_lengths) <= window):
            return attend_in_parts(query, key, value, self._parts)
        if self._keys is not None:
            key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        kernel = choose_kernel(query.device, query.dtype, dropout, window, self._transformer_engine)
        if kernel == "transformer_engine":
            return self._engine(query, key, value)
        if kernel == "flash":
            return self._flash(query, key, value, window)
        queries = query.split(self.layout.query_lengths)
        keys, values = (tensor.split(self.layout.key_lengths) for tensor in (key, value))
        outputs = [self._span(q, k, v, window, dropout) for q, k, v in zip(queries, keys, values, strict=True)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _engine(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from transformer_engine.pytorch import autocast

        # cuDNN builds a plan for each pair of longest lengths; Transformer Engine rounds its own likewise.
        queries, keys = (-(-max(each) // 64) * 64 for each in (self.layout.query_lengths, self.layout.key_lengths))
        # All layers call one module, which must therefore keep no FP8 history.
        with autocast(enabled=False):
            output = _engine_attention(query.shape[1], *key.shape[1:])(
                query.contiguous(),
                key.contiguous(),
                value.contiguous(),
                cu_seqlens_q=self._bounds[0],
                cu_seqlens_kv=self._bounds[1],
                max_seqlen_q=queries,
                max_seqlen_kv=keys,
            )
        return output.view(query.shape)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        # The kernel aligns a span's last query with its last key, as the layout does.
        output = varlen_attn(
            query,
            key,
            value,
            self._bounds[0],
            self._bounds[1],
            max(self.layout.query_lengths),
            max(self.layout.key_lengths),
            window_size=(-1 if window is None else window - 1, 0),
            enable_gqa=True,
        )
        assert isinstance(output, Tensor)
        return output

    def _span(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, dropout: float) -> Tensor:
        plain = len(query) == len(key) and (window is None or len(key) <= window)
        output = F.scaled_dot_product_attention(
            query.transpose(0, 1)[None],
            key.transpose(0, 1)[None],
            value.transpose(0, 1)[None],
            attn_mask=None if plain else self._mask(query, len(key), window),
            is_causal=plain,
            dropout_p=dropout,
            enable_gqa=True,
        )
        return output[0].transpose(0, 1)

    def _mask(self, query: Tensor, keys: int, window: int | None) -> Tensor:
        """An additive mask, built once so that every layer saves the same tensor for backward."""
        name = (len(query), keys, window)
        if name not in self._masks:
            visible = torch.ones(len(query), keys, dtype=torch.bool, device=query.device).tril(keys - len(query))
            if window is not None:
                visible = visible.triu(keys - len(query) - window + 1)
            self._masks[name] = query.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        return self._masks[name]
