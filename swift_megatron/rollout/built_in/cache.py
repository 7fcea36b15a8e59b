"""Stored keys and values, and the two attention contexts that fill and read them.

A prompt is stored once. Its answers' queries meet it in one product, each answer attends to its own tokens in
another, and the two results are mixed by their softmax masses.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swift_megatron.models.model import ShardedModel
from swift_megatron.ops.attention import PackedAttention
from swift_megatron.ops.packing import Segment, lay_out
from swift_megatron.parallel.allocator import use_small_pages
from swift_megatron.rollout.built_in.lanes import Decode, Moves

# Finite, so that a prompt wholly outside a sliding window gets no weight instead of NaN.
HIDDEN = -1e30
# Huge pages are faster, but make all of a store resident.
_LARGEST_IN_HUGE_PAGES = 128 << 20


class Store:
    """This rank's keys and values for `slots` texts of up to `length` tokens. A track is one head of one slot."""

    def __init__(self, model: ShardedModel, slots: int, length: int) -> None:
        layers = [layer.layer_number - 1 for chunk in model.chunks for layer in chunk.decoder.layers]
        self.heads = model.architecture.kv_groups // model.topology.layout.tp
        self.length = length
        shape = (len(layers), 2, slots, self.heads, length, model.architecture.head_dim)
        self._whole = torch.empty(shape, dtype=model.dtype, device=model.topology.device)
        if self._whole.is_cpu and self._whole.nbytes > _LARGEST_IN_HUGE_PAGES:
            use_small_pages(self._whole.data_ptr(), self._whole.nbytes)
        self._layers = {layer: pair.flatten(1, 2).unbind() for layer, pair in zip(layers, self._whole, strict=True)}
        self._reached = 0

    def reach(self, length: int) -> None:
        """Make `length` positions readable: masked garbage could still be NaN. Untouched pages cost a CPU nothing."""
        if length > self._reached:
            self._whole[..., self._reached : length, :] = 0
            self._reached = length

    def tracks(self, slots: Tensor) -> Tensor:
        """[n, heads] tracks of [n] slots."""
        return slots[:, None] * self.heads + torch.arange(self.heads, device=slots.device)

    def places(self, slots: Tensor, positions: Tensor) -> Tensor:
        return (self.tracks(slots) * self.length + positions[:, None]).flatten()

    def write(self, layer: int, places: Tensor, key: Tensor, value: Tensor) -> None:
        for stored, new in zip(self._layers[layer], (key, value), strict=True):
            stored.flatten(0, 1).index_copy_(0, places, new.flatten(0, 1))

    def read(self, layer: int, slots: int, length: int) -> tuple[Tensor, Tensor]:
        """[tracks, length, d] keys and values of the first `slots` slots."""
        keys, values = self._layers[layer]
        return keys[: slots * self.heads, :length], values[: slots * self.heads, :length]

    def move(self, moves: Moves) -> None:
        used = self._whole[..., : self._reached, :]
        for source, target in moves:
            used[:, :, target] = used[:, :, source]


class PrefillAttention(PackedAttention):
    """The trainer's attention over a pack of prompts and `padding` more tokens, keeping the prompts' keys."""

    def __init__(
        self, store: Store, slots: Sequence[int], lengths: Sequence[int], padding: int, device: torch.device
    ) -> None:
        super().__init__(lay_out([Segment(length) for length in (*lengths, padding) if length]), device)
        self._store, self._real = store, sum(lengths)
        store.reach(max(lengths))
        owners = torch.from_numpy(np.repeat(slots, lengths)).to(device)
        self._places = store.places(owners, self.positions[: self._real])

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, dropout: float
    ) -> Tensor:
        self._store.write(layer, self._places, key[: self._real], value[: self._real])
        return super().attend(query, key, value, layer, window, dropout)


@dataclass(frozen=True)
class DecodeShape:
    """The sizes of a decoding pass. Rows meet their prompts in a grid of `prompts` by `width` cells."""

    rows: int
    prompts: int
    width: int
    prompt_length: int
    answer_length: int

    @classmethod
    def of(cls, decode: Decode, multiple: int) -> "DecodeShape":
        """The smallest that holds `decode` in a multiple of `multiple` rows."""
        owners = [decode.slots[answer.share] for answer in decode.answers] or [0]
        return cls(
            rows=-(-len(owners) // multiple) * multiple,
            prompts=max(owners) + 1,
            width=int(np.bincount(owners).max()),
            prompt_length=max((len(share.request.prompt) for share in decode.slots), default=1),
            answer_length=max((len(answer.tokens) for answer in decode.answers), default=1),
        )

    def table(self, decode: Decode) -> NDArray[np.int64]:
        """All that differs between passes of this shape, in one array. Spare rows and cells compute unread values."""
        rows = np.zeros((self.rows, 5), np.int64)
        grid = np.zeros((self.prompts, self.width), np.int64)
        filled = [0] * self.prompts
        for row, answer in enumerate(decode.answers):
            slot = decode.slots[answer.share]
            rows[row] = answer.tokens[-1], len(answer.share.request.prompt), len(answer.tokens) - 1, slot, filled[slot]
            grid[slot, filled[slot]] = row
            filled[slot] += 1
        return np.concatenate([rows.T.ravel(), grid.ravel()])


class DecodeAttention:
    """One new token for each row. Nothing here reads a value on the host, so a CUDA graph can hold all of it."""

    def __init__(self, prompts: Store, answers: Store, shape: DecodeShape, table: Tensor) -> None:
        self._prompts, self._answers, self._shape = prompts, answers, shape
        self.tokens, self._prompt_lengths, self._steps, slots, columns = table[: 5 * shape.rows].view(5, -1)
        self.positions = self._prompt_lengths + self._steps
        self._grid = table[5 * shape.rows :].view(shape.prompts, shape.width)
        self._places = answers.places(torch.arange(shape.rows, device=table.device), self._steps)
        self._to_grid = answers.tracks(self._grid.flatten()).unflatten(0, self._grid.shape).transpose(1, 2).flatten()
        self._from_grid = (prompts.tracks(slots) * shape.width + columns[:, None]).flatten()
        self._biases: dict[int | None, tuple[Tensor, Tensor]] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, dropout: float
    ) -> Tensor:
        shape, (readers, depth) = self._shape, (query.shape[1] // key.shape[1], query.shape[2])
        if window not in self._biases:
            self._biases[window] = self._masks(window, readers)
        prompt_bias, answer_bias = self._biases[window]
        self._answers.write(layer, self._places, key, value)
        queries = query.reshape(-1, readers, depth)
        own, own_mass = attend_part(queries, *self._answers.read(layer, shape.rows, shape.answer_length), answer_bias)
        shared, shared_mass = attend_part(
            queries.index_select(0, self._to_grid).view(-1, shape.width * readers, depth),
            *self._prompts.read(layer, shape.prompts, shape.prompt_length),
            prompt_bias,
        )
        shared = shared.reshape(-1, readers, depth).index_select(0, self._from_grid)
        shared_mass = shared_mass.reshape(-1, readers).index_select(0, self._from_grid)
        weight = shared_mass.sub_(own_mass).sigmoid_().unsqueeze(2)
        return own.float().lerp_(shared.float(), weight).to(query.dtype).reshape(query.shape)

    def _masks(self, window: int | None, readers: int) -> tuple[Tensor, Tensor]:
        """Additive [tracks, 1 or queries, keys] masks for the prompts and for the answers."""
        shape, device = self._shape, self.positions.device
        ages = self._steps[:, None, None] - torch.arange(shape.answer_length, device=device)
        places = torch.arange(shape.prompt_length, device=device)
        in_answer = ages >= 0
        in_prompt = places < self._prompt_lengths[self._grid[:, :1, None]]
        if window is not None:
            in_answer = in_answer & (ages < window)
            recent = places > self.positions[self._grid[:, :, None]] - window
            in_prompt = _repeated(in_prompt & recent, readers, dim=1)
        heads = self._answers.heads
        prompt_bias, answer_bias = (torch.where(visible, 0.0, HIDDEN) for visible in (in_prompt, in_answer))
        return _repeated(prompt_bias, heads, dim=0), _repeated(answer_bias, heads, dim=0)


def _repeated(tensor: Tensor, times: int, dim: int) -> Tensor:
    return torch.stack([tensor] * times, dim + 1).flatten(dim, dim + 1)


def attend_part(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """[tracks, q, d] attention over a part of the keys, and the [tracks, q] fp32 log of that part's softmax mass."""
    if query.is_cuda:
        return attend_part_by_products(query, key, value, bias)
    # The kernel behind `scaled_dot_product_attention`, which does not pass the mass on. It misreads transposed queries.
    output, mass = torch._scaled_dot_product_flash_attention_for_cpu(
        query.contiguous().unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1), attn_mask=bias.unsqueeze(1)
    )
    return output.squeeze(1), mass.squeeze(1)


def attend_part_by_products(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    # Scores rounded to half precision would drift from the trainer's, whose kernel keeps them in fp32.
    exact = query.dtype == torch.float32
    products = torch.bmm(query, key.mT) if exact else torch.bmm(query, key.mT, out_dtype=torch.float32)
    scores = torch.add(bias, products, alpha=query.shape[2] ** -0.5)
    weights = scores.softmax(2)
    return torch.bmm(weights.to(value.dtype), value), scores.amax(2) - weights.amax(2).log()
