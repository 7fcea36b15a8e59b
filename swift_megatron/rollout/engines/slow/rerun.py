"""Keeps no cache: for each new token, the trainer's forward pass reads the sequences again."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from swift_megatron.config import TrainConfig
from swift_megatron.engine.batching.sharing import sharing_groups
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import LossOutput, Pipeline
from swift_megatron.engine.scoring import Forward, scored_at_end
from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.passes import all_tokens
from swift_megatron.rollout.engines.built_in.results import gather_completions
from swift_megatron.rollout.engines.built_in.scheduler import PREFILL_TOKENS, PartialCompletion, partition
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.rollout.engines.slow.completions import extend, next_tokens, start_completions
from swift_megatron.types import Completion, CompletionOutput, Sample


class RerunSampler:
    """Right for any model and layout that trains. A completion's cost grows with the square of its length.

    Every rank follows every completion, and the planner spreads each token's packs over the replicas.
    """

    def __init__(self, model: ShardedModel, config: TrainConfig) -> None:
        self.model, self.topology = model, model.topology
        self._at_once = config.sampler_max_sequences * self.topology.layout.dp
        self._budget = config.max_tokens_per_microbatch or PREFILL_TOKENS
        self._pipeline = Pipeline(config.model_copy(update={"max_tokens_per_microbatch": self._budget}), self.topology)

    def sync(self) -> None:
        """The weights are the trainer's own, so there is nothing to copy."""

    def close(self) -> None:
        """It holds nothing."""

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        completions = start_completions(partition(requests, 1)[0], params)
        while running := list(itertools.islice((each for each in completions if not each.finished), self._at_once)):
            extend(running, self._next_tokens(running, params), params)
        return gather_completions(requests, completions if self.topology.is_main else [], self.topology.device)

    def _next_tokens(self, running: list[PartialCompletion], params: SamplingParams) -> Tensor:
        topology, pipeline = self.topology, self._pipeline
        chosen = torch.zeros(2, len(running), device=topology.device)

        def forward_step(packs: Iterator[list[Sample]], chunk: nn.Module) -> tuple[Tensor, Callable[..., LossOutput]]:
            forward = Forward.run(chunk, pipeline.pack(next(packs)))
            batch = forward.batch

            def choose(_: Tensor) -> LossOutput:
                if rows := [batch.samples[slot].row for slot in batch.slots.tolist()]:
                    hidden = all_tokens(self.model, forward.hidden).index_select(0, batch.sources)
                    samples = next_tokens(self.model, hidden, [running[row] for row in rows], params)
                    if topology.tp.rank() == 0:
                        chosen[:, rows] = samples
                return chosen.new_zeros(()), batch.num_tokens, {}

            return forward.hidden, choose

        so_far = (Completion(np.array(each.tokens, np.int32), np.zeros(0, np.float32)) for each in running)
        requests = [each.share.request for each in running]
        sequences = [
            Sample(row, requests[row].prompt, (scored_at_end(each),), images=requests[row].images)
            for row, each in enumerate(so_far)
        ]
        step_batch = StepBatch(sharing_groups(sequences, self._budget))
        pipeline.run(self.model.chunks, step_batch, forward_step, pipeline.pack_length)
        if topology.layout.world > 1:
            dist.all_reduce(chosen)
        return chosen
