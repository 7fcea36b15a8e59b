"""The two attention contexts that fill and read the KV cache.

A prompt is stored once. Its completions' queries meet it in one matmul, each completion attends to its own tokens in
another, and the partial outputs are merged by log-sum-exp.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swift_megatron.ops.attention import PackedAttention, Phase
from swift_megatron.ops.logprobs import soft_capped
from swift_megatron.ops.packing import Segment, lay_out
from swift_megatron.ops.recurrent.recurrence import Recurrence
from swift_megatron.rollout.engines.built_in.kv_cache import KVCache, SlotShape, tracks
from swift_megatron.rollout.engines.built_in.state import DecodeState
from swift_megatron.utils.compiled import compiled_on_cuda
from swift_megatron.utils.transfer import to_device

# Finite, so that a prompt wholly outside a sliding window gets no weight instead of NaN.
HIDDEN = -1e30


class PrefillAttention(PackedAttention):
    """The trainer's attention over a pack of prompts and `padding` more tokens, keeping the prompts' keys."""

    phase: Phase = "prefill"

    def __init__(
        self,
        cache: KVCache,
        slots: Sequence[int],
        lengths: Sequence[int],
        padding: int,
        device: torch.device,
        in_image: NDArray[np.bool_] | None = None,
    ) -> None:
        super().__init__(
            lay_out([Segment(length) for length in (*lengths, padding) if length]), device, in_image=in_image
        )
        self._cache = cache
        longest, real = max(lengths, default=0), sum(lengths)
        cache.reach(longest)
        owners = to_device(np.repeat(np.array(slots, np.int64), lengths), device)
        to_end = np.repeat(np.array(lengths, np.int64), lengths) - self.layout.positions[:real]
        self._kept: dict[SlotShape, tuple[Tensor | slice, Tensor]] = {}
        for shape in set(cache.shapes.values()):
            rows = to_device(np.flatnonzero(to_end <= shape.length), device) if longest > shape.length else slice(real)
            self._kept[shape] = rows, cache.places(shape, owners[rows], self.positions[rows])

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        rows, places = self._kept[self._cache.shapes[layer]]
        self._cache.write(layer, places, key[rows], value[rows])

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
        if not stored:
            self.store(layer, key, value)
        return super().attend(
            query, key, value, layer, scale, window, dropout, sinks=sinks, softcap=softcap, two_way=two_way
        )


class DecodeAttention:
    """One new token for each row. Nothing here reads a value on the host, so a CUDA graph can hold all of it."""

    phase: Phase = "decode"
    recurrence: Recurrence

    def __init__(self, prompts: KVCache, completions: KVCache, state: DecodeState) -> None:
        self._prompts, self._completions, self._state = prompts, completions, state
        shape, grid = state.shape, state.grid
        self.positions = state.first_positions + state.offsets
        rows = torch.arange(shape.rows, device=grid.device)
        self._places = {
            each: completions.places(each, rows, state.offsets) for each in set(completions.shapes.values())
        }
        self._grid_orders = {
            heads: (
                tracks(grid.flatten(), heads).unflatten(0, grid.shape).transpose(1, 2).flatten(),
                (tracks(state.slots, heads) * shape.width + state.columns[:, None]).flatten(),
            )
            for heads in {each.heads for each in self._places}
        }
        self._biases: dict[tuple[SlotShape, SlotShape, int | None, int], tuple[Tensor, Tensor]] = {}

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        self._completions.write(layer, self._places[self._completions.shapes[layer]], key, value)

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
        shape, kept, depth = self._state.shape, self._completions.shapes[layer], query.shape[2]
        readers = query.shape[1] // kept.heads
        kind = self._prompts.shapes[layer], kept, window, readers
        if kind not in self._biases:
            self._biases[kind] = self._masks(layer, window, readers)
        prompt_bias, completion_bias = self._biases[kind]
        to_grid, from_grid = self._grid_orders[kept.heads]
        if not stored:
            self.store(layer, key, value)
        queries = query.reshape(-1, readers, depth)
        own, own_lse = attend_part(
            queries,
            *self._completions.read(layer, shape.rows, shape.completion_length),
            completion_bias,
            scale,
            softcap,
        )
        shared, shared_lse = attend_part(
            queries.index_select(0, to_grid).view(-1, shape.width * readers, depth),
            *self._prompts.read(layer, shape.prompts, shape.prompt_length),
            prompt_bias,
            scale,
            softcap,
        )
        shared, shared_lse = shared.reshape(-1, *own.shape[1:]), shared_lse.reshape(-1, readers)
        return _merge(own, own_lse, shared, shared_lse, from_grid, sinks).reshape(*query.shape[:2], -1)

    def _masks(self, layer: int, window: int | None, readers: int) -> tuple[Tensor, Tensor]:
        """Additive [tracks, 1 or queries, keys] masks for the prompts and for the completions."""
        state, device, heads = self._state, self.positions.device, self._prompts.shapes[layer].heads
        offsets, lengths = state.offsets[:, None, None], state.prompt_lengths[state.grid[:, :1, None]]
        if window is None:
            in_completion = torch.arange(state.shape.completion_length, device=device) <= offsets
            in_prompt = torch.arange(state.shape.prompt_length, device=device) < lengths
        else:
            ages = self._completions.ages(layer, offsets, state.shape.completion_length)
            in_completion = (ages <= offsets) & (ages < window)
            ages = self._prompts.ages(layer, lengths - 1, state.shape.prompt_length)
            recent = ages + state.offsets[state.grid[:, :, None]] < window - 1
            in_prompt = _repeated((ages < lengths) & recent, readers, dim=1)
        prompt_bias, completion_bias = (torch.where(visible, 0.0, HIDDEN) for visible in (in_prompt, in_completion))
        return _repeated(prompt_bias, heads, dim=0), _repeated(completion_bias, heads, dim=0)


def _repeated(tensor: Tensor, times: int, dim: int) -> Tensor:
    return torch.stack([tensor] * times, dim + 1).flatten(dim, dim + 1)


def attend_part(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """[tracks, q, v] attention over a part of the keys, and the [tracks, q] fp32 log-sum-exp of its scores."""
    if query.is_cuda or softcap is not None or key.shape[2] != value.shape[2]:
        # Scores rounded to half precision would drift from the trainer's, whose kernel keeps them in fp32.
        if query.is_cuda and query.dtype != torch.float32:
            dots = torch.bmm(query, key.mT, out_dtype=torch.float32)
        else:
            dots = torch.bmm(query.float(), key.mT.float())
        weights, lse = _softmax(dots, bias, scale, softcap, value.dtype)
        return torch.bmm(weights, value), lse
    # The kernel behind `scaled_dot_product_attention`, which drops the log-sum-exp. It misreads transposed queries.
    output, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        query.contiguous().unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1), attn_mask=bias.unsqueeze(1), scale=scale
    )
    return output.squeeze(1), lse.squeeze(1)


@compiled_on_cuda
def _softmax(
    dots: Tensor, bias: Tensor, scale: float, softcap: float | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scores = soft_capped(dots * scale, softcap) + bias
    largest = scores.amax(2, keepdim=True)
    weights = (scores - largest).exp()
    total = weights.sum(2, keepdim=True)
    return (weights / total).to(dtype), (largest + total.log()).squeeze(2)


@compiled_on_cuda
def _merge(
    own: Tensor, own_lse: Tensor, shared: Tensor, shared_lse: Tensor, from_grid: Tensor, sinks: Tensor | None
) -> Tensor:
    shared_lse = shared_lse.index_select(0, from_grid)
    merged = own.float().lerp(shared.index_select(0, from_grid).float(), (shared_lse - own_lse).sigmoid().unsqueeze(2))
    if sinks is not None:
        over_sinks = torch.logaddexp(own_lse, shared_lse).reshape(-1, len(sinks)) - sinks.float()
        merged = merged * over_sinks.sigmoid().reshape(*own_lse.shape, 1)
    return merged.to(own.dtype)
