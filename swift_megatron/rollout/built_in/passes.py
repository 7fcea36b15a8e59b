"""Runs one lane's passes on this rank's chunks."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.models.model import ShardedModel
from swift_megatron.parallel.collectives import gather_rows
from swift_megatron.parallel.cpu_matmul import linear
from swift_megatron.rollout.built_in.cache import DecodeAttention, DecodeShape, PrefillAttention, Store
from swift_megatron.rollout.built_in.draws import draw
from swift_megatron.rollout.built_in.graphs import Graphs, bucket, is_self_contained, uses_graphs
from swift_megatron.rollout.built_in.lanes import Decode, Lane, Prefill
from swift_megatron.rollout.interface import SamplingParams


class LaneRunner:
    """A lane and its cache.

    Attributes:
        current: The pass on its way through the chunks, if any.
    """

    def __init__(self, model: ShardedModel, lane: Lane, params: SamplingParams) -> None:
        self.model, self.lane, self.params = model, lane, params
        self.device, layout, config = model.topology.device, model.topology.layout, model.chunks[0].config
        self.current: Prefill | Decode | None = None
        self._token_shards = layout.tp if layout.sequence_parallel else 1
        self._multiple = layout.forward_multiple
        self._limit = DecodeShape(
            self._padded(lane.rows), lane.prompts, lane.width, lane.longest_prompt, params.max_tokens
        )
        self._prompts = Store(model, self._limit.prompts, self._limit.prompt_length)
        self._answers = Store(model, self._limit.rows, self._limit.answer_length)
        self._graphs = Graphs() if uses_graphs(self.device, config) else None
        # Inference mode spares a CPU some dispatch. Other passes keep buffers, which training could then not use.
        is_lean = self._graphs is None and is_self_contained(config)
        self._decoding_mode = torch.inference_mode if is_lean else torch.no_grad

    def incoming(self) -> Tensor:
        """Room for what the stage before sends of the current pass."""
        assert self.current is not None
        if isinstance(self.current, Prefill):
            tokens = self._padded(sum(_prompt_lengths(self.current)))
        else:
            tokens = self._shape(self.current).rows
        shape = (tokens // self._token_shards, 1, self.model.architecture.hidden)
        return torch.empty(shape, dtype=self.model.dtype, device=self.device)

    def forward(self, vp_stage: int, received: Tensor | None) -> Tensor:
        assert self.current is not None
        if isinstance(self.current, Prefill):
            return self._prefill(self.current, vp_stage, received)
        with self._decoding_mode():
            return self._decode(self.current, vp_stage, received)

    def choose(self, hidden: Tensor) -> Tensor:
        """On the last stage: [2, answers] float64 next tokens and their log-probs."""
        assert self.current is not None
        answers, group = self.current.answers, self.model.topology.tp
        hidden = gather_rows(hidden, group).flatten(0, 2) if self._token_shards > 1 else hidden[:, 0]
        if isinstance(self.current, Prefill):
            counts = [len(share.members) for share in self.current.slots]
            hidden = hidden[np.repeat(np.cumsum(_prompt_lengths(self.current)) - 1, counts).tolist()]
        hidden, weight = self.model.chunks[-1].head_operands(hidden[: len(answers)])
        logits = gather_rows(linear(hidden, weight), group).transpose(0, 1).flatten(1)
        tokens, logprobs = draw(logits[:, : self.model.architecture.vocab_size].float(), answers, self.params)
        drawn = torch.stack([tokens.double(), logprobs.double()])
        if group.size() > 1:
            # A GPU's cumulative sum need not round alike on every rank.
            dist.broadcast(drawn, group=group, group_src=0)
        return drawn

    def record(self, drawn: Tensor) -> None:
        assert self.current is not None
        tokens, logprobs = drawn.tolist()
        answer_moves, prompt_moves = self.lane.record(self.current, list(map(int, tokens)), logprobs)
        self._answers.move(answer_moves)
        self._prompts.move(prompt_moves)

    def _prefill(self, prefill: Prefill, vp_stage: int, received: Tensor | None) -> Tensor:
        lengths = _prompt_lengths(prefill)
        padding = self._padded(sum(lengths)) - sum(lengths)
        tokens = np.concatenate([*(share.request.prompt for share in prefill.slots), np.zeros(padding, np.int64)])
        attention = PrefillAttention(self._prompts, list(prefill.slots.values()), lengths, padding, self.device)
        return self._run(vp_stage, torch.from_numpy(tokens).to(self.device), attention, received)

    def _decode(self, decode: Decode, vp_stage: int, received: Tensor | None) -> Tensor:
        shape = self._shape(decode)
        self._prompts.reach(shape.prompt_length)
        self._answers.reach(shape.answer_length)

        def run(table: Tensor, hidden: Tensor | None = None) -> Tensor:
            attention = DecodeAttention(self._prompts, self._answers, shape, table)
            return self._run(vp_stage, attention.tokens, attention, hidden)

        table = torch.from_numpy(shape.table(decode)).to(self.device)
        inputs = [table] if received is None else [table, received]
        return self._graphs.run((vp_stage, shape), run, *inputs) if self._graphs else run(*inputs)

    def _run(
        self, vp_stage: int, tokens: Tensor, attention: PrefillAttention | DecodeAttention, received: Tensor | None
    ) -> Tensor:
        chunk = self.model.chunks[vp_stage]
        chunk.set_input_tensor(received)
        hidden = chunk(tokens, attention)
        chunk.set_input_tensor(None)
        return hidden

    def _shape(self, decode: Decode) -> DecodeShape:
        shape = DecodeShape.of(decode, self._multiple)
        return bucket(shape, self._limit) if self._graphs else shape

    def _padded(self, tokens: int) -> int:
        return -(-tokens // self._multiple) * self._multiple


def _prompt_lengths(prefill: Prefill) -> list[int]:
    return [len(share.request.prompt) for share in prefill.slots]
