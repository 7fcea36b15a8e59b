"""What a decode batch keeps on the device, so that one step can follow another without the host."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.scheduler import PartialCompletion, Round
from swift_megatron.rollout.engines.built_in.shapes import DecodeShape
from swift_megatron.utils.transfer import to_device


class DecodeState:
    """A round's inputs and outputs. Spare rows, and rows whose completion has ended, compute values that nobody reads.

    Attributes:
        tokens: [rows] the next step's input. It is current on the first and the last pipeline stage.
        offsets: [rows] the place of that token in its row.
        first_positions: [rows] the rotary position from which `offsets` count.
        slots, columns: [rows] each row's cell in `grid`, which holds the rows of each prompt.
        samples: [steps, 2, rows] the tokens and log-probs of the steps so far.
        received: Room for the hidden states that the stage before sends.
        experts: For router replay, [rows, steps, layers, top-k] indices of each chunk that has routers.
    """

    def __init__(
        self, model: ShardedModel, planned: Round, shape: DecodeShape, max_steps: int, with_history: bool
    ) -> None:
        device, rows = model.topology.device, shape.rows
        self.shape = shape
        self._table = to_device(_table(planned, shape), device)
        by_row, grid, self._step = self._table.split([7 * rows, shape.prompts * shape.width, 1])
        self.tokens, self.prompt_lengths, self.first_positions, *rest = by_row.view(7, rows)
        self.offsets, self.slots, self.columns, self._ends = rest
        self.grid = grid.view(shape.prompts, shape.width)
        self._uniforms = to_device(_uniforms(planned.running, rows, max_steps), device)
        self._history = None
        if with_history:
            length = shape.prompt_length + shape.completion_length
            self._history = to_device(token_history(planned.running, rows, length, spare=max_steps), device)
        self.samples = torch.empty(max_steps, 2, rows, dtype=torch.float32, device=device)
        self.received = hidden_buffer(model, rows)
        self.experts: dict[int, Tensor] = {}

    def load(self, other: "DecodeState") -> None:
        """Take the inputs of another round of the same shape, at the addresses that a graph reads."""
        self._table.copy_(other._table)
        self._uniforms.copy_(other._uniforms)
        if self._history is not None and other._history is not None:
            self._history.copy_(other._history)

    def uniforms(self) -> Tensor:
        """[rows] the numbers that decide this step's tokens."""
        return self._uniforms.index_select(0, self._step)[0]

    def history(self) -> Tensor | None:
        """[rows, n] the ids of each row so far, if a repetition penalty needs them."""
        return None if self._history is None else self._history.index_copy_(1, self._step, self.tokens[:, None])

    def record(self, samples: Tensor) -> None:
        self.samples.index_copy_(0, self._step, samples[None])
        self.tokens.copy_(samples[0])

    def record_experts(self, vp_stage: int, indices: Tensor) -> None:
        """The first call makes room. It is a graph's warm-up, so the capture finds that room outside its pool."""
        if vp_stage not in self.experts:
            self.experts[vp_stage] = indices.new_zeros(len(indices), len(self.samples), *indices.shape[1:])
        self.experts[vp_stage].index_copy_(1, self._step, indices[:, None])

    def advance(self) -> None:
        self._step.add_(1)
        # A completion that has reached the length limit must stay inside its row of the cache, and the model's context.
        torch.minimum(self.offsets + 1, self._ends, out=self.offsets)


def hidden_buffer(model: ShardedModel, tokens: int) -> Tensor | None:
    """Room for this rank's part of the hidden states that pass between pipeline stages."""
    layout = model.topology.layout
    if layout.pp == 1:
        return None
    shape = (tokens // layout.tp if layout.sequence_parallel else tokens, 1, model.architecture.pipeline_width(layout))
    return torch.zeros(shape, dtype=model.dtype, device=model.topology.device)


def token_history(completions: Sequence[PartialCompletion], rows: int, length: int, spare: int) -> NDArray[np.int64]:
    """[rows, spare + length] each prompt and completion, padded on the left with a repeat, which changes no penalty."""
    history = np.zeros((rows, spare + length), np.int64)
    for row, completion in zip(history, completions, strict=False):
        ids = completion.text()
        # An image's ids are in no vocabulary, and its placeholder is never sampled.
        ids = ids[ids >= 0]
        row[: -len(ids)], row[-len(ids) :] = ids[0], ids
    return history


def _table(planned: Round, shape: DecodeShape) -> NDArray[np.int64]:
    rows = np.zeros((shape.rows, 7), np.int64)
    grid = np.zeros((shape.prompts, shape.width), np.int64)
    filled = [0] * shape.prompts
    for row, completion in enumerate(planned.running):
        slot, prompt_length = planned.slots[completion.share], len(completion.share.request.prompt)
        # A new completion's token is filled in on the device, by its prefill.
        token = completion.tokens[-1] if completion.tokens else 0
        end = min(len(completion.lead) + len(completion.uniforms), shape.completion_length) - 1
        rows[row] = (
            token,
            prompt_length,
            prompt_length + completion.rope_shift,
            completion.offset,
            slot,
            filled[slot],
            end,
        )
        grid[slot, filled[slot]] = row
        filled[slot] += 1
    return np.concatenate([rows.T.ravel(), grid.ravel(), [0]])


def _uniforms(completions: Sequence[PartialCompletion], rows: int, steps: int) -> NDArray[np.float64]:
    uniforms = np.ones((steps, rows))
    for row, completion in enumerate(completions):
        start = completion.length_before_decode
        own = completion.uniforms[start : start + steps]
        uniforms[: len(own), row] = own
    return uniforms
