"""The two attention contexts that fill and read the KV cache.

A prompt is stored once. Its completions' queries meet it in one matmul, each completion attends to its own tokens in
another, and the partial outputs are merged by log-sum-exp.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from swift_megatron.ops.attention import PackedAttention
from swift_megatron.ops.packing import Segment, lay_out
from swift_megatron.rollout.engines.built_in.kv_cache import KVCache, tracks
from swift_megatron.rollout.engines.built_in.state import DecodeState
from swift_megatron.utils.compiled import compiled_on_cuda
from swift_megatron.utils.transfer import to_device

# Finite, so that a prompt wholly outside a sliding window gets no weight instead of NaN.
HIDDEN = -1e30


class PrefillAttention(PackedAttention):
    """The trainer's attention over a pack of prompts and `padding` more tokens, keeping the prompts' keys."""

    def __init__(
        self, cache: KVCache, slots: Sequence[int], lengths: Sequence[int], padding: int, device: torch.device
    ) -> None:
        super().__init__(lay_out([Segment(length) for length in (*lengths, padding) if length]), device)
        self._cache, self._real = cache, sum(lengths)
        cache.reach(max(lengths, default=0))
        owners = to_device(np.repeat(np.array(slots, np.int64), lengths), device)
        self._places = cache.places(owners, self.positions[: self._real])

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None, dropout: float
    ) -> Tensor:
        self._cache.write(layer, self._places, key[: self._real], value[: self._real])
        return super().attend(query, key, value, layer, scale, window, dropout)


class DecodeAttention:
    """One new token for each row. Nothing here reads a value on the host, so a CUDA graph can hold all of it."""

    def __init__(self, prompts: KVCache, completions: KVCache, state: DecodeState) -> None:
        self._prompts, self._completions, self._state = prompts, completions, state
        shape, grid = state.shape, state.grid
        self.positions = state.prompt_lengths + state.offsets
        self._places = completions.places(torch.arange(shape.rows, device=grid.device), state.offsets)
        self._grid_orders = {
            heads: (
                tracks(grid.flatten(), heads).unflatten(0, grid.shape).transpose(1, 2).flatten(),
                (tracks(state.slots, heads) * shape.width + state.columns[:, None]).flatten(),
            )
            for heads in self._places
        }
        self._biases: dict[tuple[int | None, int, int], tuple[Tensor, Tensor]] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None, dropout: float
    ) -> Tensor:
        shape, heads, depth = self._state.shape, key.shape[1], query.shape[2]
        readers = query.shape[1] // heads
        if (window, heads, readers) not in self._biases:
            self._biases[window, heads, readers] = self._masks(window, heads, readers)
        prompt_bias, completion_bias = self._biases[window, heads, readers]
        to_grid, from_grid = self._grid_orders[heads]
        self._completions.write(layer, self._places, key, value)
        queries = query.reshape(-1, readers, depth)
        own, own_lse = attend_part(
            queries, *self._completions.read(layer, shape.rows, shape.completion_length), completion_bias, scale
        )
        shared, shared_lse = attend_part(
            queries.index_select(0, to_grid).view(-1, shape.width * readers, depth),
            *self._prompts.read(layer, shape.prompts, shape.prompt_length),
            prompt_bias,
            scale,
        )
        shared, shared_lse = shared.reshape(-1, readers, depth), shared_lse.reshape(-1, readers)
        return _merge(own, own_lse, shared, shared_lse, from_grid).reshape(query.shape)

    def _masks(self, window: int | None, heads: int, readers: int) -> tuple[Tensor, Tensor]:
        """Additive [tracks, 1 or queries, keys] masks for the prompts and for the completions."""
        state, device = self._state, self.positions.device
        ages = state.offsets[:, None, None] - torch.arange(state.shape.completion_length, device=device)
        places = torch.arange(state.shape.prompt_length, device=device)
        in_completion = ages >= 0
        in_prompt = places < state.prompt_lengths[state.grid[:, :1, None]]
        if window is not None:
            in_completion = in_completion & (ages < window)
            recent = places > self.positions[state.grid[:, :, None]] - window
            in_prompt = _repeated(in_prompt & recent, readers, dim=1)
        prompt_bias, completion_bias = (torch.where(visible, 0.0, HIDDEN) for visible in (in_prompt, in_completion))
        return _repeated(prompt_bias, heads, dim=0), _repeated(completion_bias, heads, dim=0)


def _repeated(tensor: Tensor, times: int, dim: int) -> Tensor:
    return torch.stack([tensor] * times, dim + 1).flatten(dim, dim + 1)


def attend_part(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """[tracks, q, d] attention over a part of the keys, and the [tracks, q] fp32 log-sum-exp of its scores."""
    if query.is_cuda:
        # Scores rounded to half precision would drift from the trainer's, whose kernel keeps them in fp32.
        exact = query.dtype == torch.float32
        dots = torch.bmm(query, key.mT) if exact else torch.bmm(query, key.mT, out_dtype=torch.float32)
        weights, lse = _softmax(dots, bias, scale, value.dtype)
        return torch.bmm(weights, value), lse
    # The kernel behind `scaled_dot_product_attention`, which drops the log-sum-exp. It misreads transposed queries.
    output, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        query.contiguous().unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1), attn_mask=bias.unsqueeze(1), scale=scale
    )
    return output.squeeze(1), lse.squeeze(1)


@compiled_on_cuda
def _softmax(dots: Tensor, bias: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scores = dots * scale + bias
    largest = scores.amax(2, keepdim=True)
    weights = (scores - largest).exp()
    total = weights.sum(2, keepdim=True)
    return (weights / total).to(dtype), (largest + total.log()).squeeze(2)


@compiled_on_cuda
def _merge(own: Tensor, own_lse: Tensor, shared: Tensor, shared_lse: Tensor, from_grid: Tensor) -> Tensor:
    weight = (shared_lse.index_select(0, from_grid) - own_lse).sigmoid().unsqueeze(2)
    return own.float().lerp(shared.index_select(0, from_grid).float(), weight).to(own.dtype)
