"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) in plain torch and in fp32.

A value head has a [key_dim, value_dim] state S. With q and k scaled to unit length, each token does

    S <- exp(g) S;    u = beta (v - k S);    S <- S + k' u;    output = q S / sqrt(key_dim)

A chunk's updates u solve one triangular system, so only the states pass from chunk to chunk in order.

Inputs are [t, key heads, c]: a head's q, its k, and the v of each value head that it serves. Gates are
[t, value heads, 2]: g and beta.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swift_megatron.ops.packing import Segment
from swift_megatron.ops.recurrent.chunks import Chunks, Wave
from swift_megatron.utils.transfer import to_device

# Smaller chunks take less arithmetic and padding, and more launches.
CHUNK_SIZES = {"cpu": 32, "cuda": 64}
# A decay below this is nothing in fp32, and on its way to 0 it would be a denormal number, which is slow.
_LEAST_LOG_DECAY = -40.0


class ChunkedDeltaRule:
    """Each segment starts from the final state of its prefix."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._chunks = Chunks(segments, CHUNK_SIZES[device.type], device)

    def __call__(self, inputs: Tensor, gates: Tensor, key_dim: int) -> Tensor:
        """[t, value heads, value_dim]."""
        return _DeltaRule.apply(inputs, gates, key_dim, self._chunks)

    def with_final_states(
        self, inputs: Tensor, gates: Tensor, key_dim: int, initial: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Also [segments, value heads, key_dim, value_dim], as `initial` is if the segments do not start from zeros.

        No segment may be empty or have a prefix. No gradient.
        """
        finals: list[Tensor] = []
        if initial is not None:
            initial = initial.index_select(0, to_device(self._chunks.first_segments, initial.device)).flatten(0, 1)
        output, _, _ = _forward(_Operands(inputs, gates, key_dim, self._chunks), finals, initial)
        states = [state for each in finals for state in each.split(gates.shape[1])]
        return output, torch.stack([states[place] for place in self._chunks.last_segments.argsort()])


def unit_length(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The scaled vectors, and the factor on each."""
    factors = (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square() + 1e-6).rsqrt()
    return vectors * factors, factors


def _decay(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(_LEAST_LOG_DECAY, 0).exp_()


class _Operands:
    """[chunks x value heads, size, ...] of all that needs no state.

    Attributes:
        since_start, until_end: The decay from the chunk's start to each token, and from there to its end.
        between: The decay from the column's token to the row's, and 0 for a later one.
        scores, overlaps: Each query's scaled and decayed products with the keys, and each key's plain ones.
        reading_query, reading_key: Queries and keys as they meet the state at the chunk's start.
        writing_key: Keys as they enter the state at its end.
    """

    def __init__(self, inputs: Tensor, gates: Tensor, key_dim: int, chunks: Chunks) -> None:
        self.chunks, self.dtype, self.heads, self.scale = chunks, inputs.dtype, gates.shape[1], key_dim**-0.5
        self.readers = self.heads // inputs.shape[1]
        query, key, value = chunks.cut(inputs).tensor_split([key_dim, 2 * key_dim], -1)
        self.units = unit_length(query), unit_length(key)
        self.query, self.key = (
            unit[:, :, None].expand(-1, -1, self.readers, -1, -1).flatten(0, 2) for unit, _ in self.units
        )
        self.value = value.unflatten(-1, (self.readers, -1)).transpose(2, 3).flatten(0, 2).contiguous()
        # With both gates at 0, the tokens that fill a chunk up leave the state alone.
        log_decay, self.beta = (chunks.cut(gates) * chunks.real).flatten(0, 1).split(1, -1)
        summed = log_decay.cumsum(1)
        self.since_start, self.until_end = _decay(summed), _decay(summed[:, -1:] - summed)
        self.between = _decay(summed - summed.mT).tril_()
        self.scores = torch.bmm(self.query, self.key.mT).mul_(self.between).mul_(self.scale)
        self.overlaps = torch.bmm(self.key, self.key.mT)
        self.reading_query, self.reading_key = self.query * (self.since_start * self.scale), self.key * self.since_start
        self.writing_key = self.key * self.until_end

    def rows(self, wave: Wave, count: int | None = None) -> slice:
        """Those of a wave's chunks, or of the first `count`."""
        start = wave.chunks.start
        return slice(start * self.heads, (wave.chunks.stop if count is None else start + count) * self.heads)

    def inherited(self, wave: Wave, states: Tensor) -> Tensor:
        """The states at which a wave starts, from those at which the one before ends."""
        if wave.parents is None:
            return states[: (wave.chunks.stop - wave.chunks.start) * self.heads]
        return states.unflatten(0, (-1, self.heads)).index_select(0, wave.parents).flatten(0, 1)

    def advanced(self, rows: slice, states: Tensor | None, updates: Tensor) -> Tensor:
        """The states at the end of some first chunks of a wave."""
        keys = self.writing_key[rows].mT
        if states is None:
            return torch.bmm(keys, updates[rows])
        return (states[: len(keys)] * self.since_start[rows, -1:]).baddbmm_(keys, updates[rows])

    def joined(self, chunked: Tensor, dtype: torch.dtype) -> Tensor:
        return self.chunks.joined(chunked.unflatten(0, (-1, self.heads)), dtype)


def _forward(
    x: _Operands, finals: list[Tensor] | None = None, states: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, each token's update, and the inverse of each chunk's system. `finals` takes the last states."""
    identity = torch.eye(x.chunks.size, device=x.key.device)
    # The decays factor out of the inverse.
    inverse = x.between * torch.linalg.solve_triangular(x.overlaps * x.beta, identity, upper=False, unitriangular=True)
    weighted = inverse * x.beta.mT
    updates, output = torch.empty_like(x.value), torch.zeros_like(x.value)
    for wave in x.chunks.waves:
        rows = x.rows(wave)
        if states is not None:
            states = x.inherited(wave, states)
            x.value[rows].baddbmm_(x.reading_key[rows], states, alpha=-1)
            torch.bmm(x.reading_query[rows], states, out=output[rows])
        torch.bmm(weighted[rows], x.value[rows], out=updates[rows])
        states = x.advanced(x.rows(wave, wave.continued) if finals is None else rows, states, updates)
        if finals is not None and len(ended := states[wave.continued * x.heads :]):
            finals.append(ended.clone())
    return x.joined(output.baddbmm_(x.scores, updates), x.dtype), updates, inverse


def _starting_states(x: _Operands, updates: Tensor) -> list[Tensor | None]:
    starts: list[Tensor | None] = [None]
    for wave, following in zip(x.chunks.waves, x.chunks.waves[1:], strict=False):
        starts.append(x.inherited(following, x.advanced(x.rows(wave, wave.continued), starts[-1], updates)))
    return starts


def _scan_backward(x: _Operands, grad: Tensor, updates: Tensor, inverse: Tensor) -> tuple[Tensor, ...]:
    """The gradients that pass through states.

    They are those of: the system's right side, `reading_query`, `reading_key` (yet to be multiplied by -beta),
    `writing_key`, and a whole chunk's decay.
    """
    grad_updates, grad_right = torch.bmm(x.scores.mT, grad), torch.empty_like(grad)
    grad_query, grad_reading, grad_writing = (torch.zeros_like(x.reading_key) for _ in range(3))
    grad_whole = grad.new_zeros(len(grad), 1, 1)
    starts, grad_end = _starting_states(x, updates), None
    for wave in reversed(x.chunks.waves):
        rows, continued, states = x.rows(wave), x.rows(wave, wave.continued), starts.pop()
        if grad_end is not None:
            grad_updates[continued].baddbmm_(x.writing_key[continued], grad_end)
            torch.bmm(updates[continued], grad_end.mT, out=grad_writing[continued])
        torch.bmm(inverse[rows].mT, grad_updates[rows], out=grad_right[rows])
        if states is None:
            break
        torch.bmm(grad[rows], states.mT, out=grad_query[rows])
        torch.bmm(grad_right[rows], states.mT, out=grad_reading[rows])
        grad_start = torch.bmm(x.reading_query[rows].mT, grad[rows])
        grad_start.baddbmm_(x.reading_key[rows].mT, grad_right[rows] * x.beta[rows], alpha=-1)
        if grad_end is not None:
            grad_start[: len(grad_end)].addcmul_(grad_end, x.since_start[continued, -1:])
            grad_whole[continued] = grad_end.mul_(states[: len(grad_end)]).sum((1, 2), keepdim=True)
        grad_end = grad_start
        if wave.parents is not None:
            by_chunk = grad_start.unflatten(0, (-1, x.heads))
            summed = by_chunk.new_zeros(x.chunks.waves[len(starts) - 1].continued, *by_chunk.shape[1:])
            grad_end = summed.index_add_(0, wave.parents, by_chunk).flatten(0, 1)
    return grad_right, grad_query, grad_reading, grad_writing, grad_whole


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _backward(x: _Operands, grad: Tensor, updates: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    grad = x.chunks.cut(grad).mul_(x.chunks.real).flatten(0, 1)
    grad_right, grad_query, grad_reading, grad_writing, grad_whole = _scan_backward(x, grad, updates, inverse)
    grad_scores = torch.bmm(grad, updates.mT)
    grad_system = torch.bmm(grad_right, updates.mT).mul_(x.between).tril_(-1).neg_()
    grad_overlaps, recalled = grad_system * x.beta, _dot(grad_reading, x.reading_key)
    grad_beta = _dot(grad_right, x.value) - recalled + _dot(grad_system, x.overlaps)

    # A token's decay acts on what it and later tokens read, and on what earlier tokens wrote.
    pairs = (grad_scores * x.scores).addcmul_(grad_overlaps, x.overlaps).tril_(-1)
    read = _dot(grad_query, x.reading_query) - x.beta * recalled + (pairs - pairs.mT).sum(-1, keepdim=True)
    grad_decay = read.flip(1).cumsum(1).flip(1) + grad_whole * x.since_start[:, -1:]
    grad_decay[:, 1:] += _dot(grad_writing, x.writing_key)[:, :-1].cumsum(1)

    grad_scores.mul_(x.between).mul_(x.scale)
    grad_query.mul_(x.since_start * x.scale).baddbmm_(grad_scores, x.key)
    grad_key = grad_writing.mul_(x.until_end).addcmul_(grad_reading, x.beta * x.since_start, value=-1)
    grad_key.baddbmm_(grad_scores.mT, x.query).baddbmm_(grad_overlaps + grad_overlaps.mT, x.key)
    parts = []
    for each, (unit, factors) in zip((grad_query, grad_key), x.units, strict=True):
        each = each.view_as(unit) if x.readers == 1 else each.unflatten(0, (*unit.shape[:2], -1)).sum(2)
        parts.append(each.addcmul_(unit, _dot(each, unit), value=-1).mul_(factors))
    parts += grad_right.mul_(x.beta).unflatten(0, (*parts[0].shape[:2], -1)).unbind(2)
    grad_gates = torch.cat([grad_decay, grad_beta], -1)
    return x.chunks.joined(torch.cat(parts, -1), x.dtype), x.joined(grad_gates, torch.float32)


class _DeltaRule(torch.autograd.Function):
    """It saves no state: backward makes them again from the updates, with one matmul for each wave."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gates: Tensor, key_dim: int, chunks: Chunks) -> Tensor:
        output, updates, inverse = _forward(_Operands(inputs, gates, key_dim, chunks))
        ctx.save_for_backward(inputs, gates, updates, inverse)
        ctx.key_dim, ctx.chunks = key_dim, chunks
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        inputs, gates, updates, inverse = ctx.saved_tensors
        return *_backward(_Operands(inputs, gates, ctx.key_dim, ctx.chunks), grads[0], updates, inverse), None, None
