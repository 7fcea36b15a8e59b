"""Samples a chat's replies on all ranks, while rank 0 watches them grow."""

import dataclasses
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.sampler import BuiltInSampler
from swift_megatron.rollout.engines.collective import WholeCallBatcher
from swift_megatron.rollout.engines.create import built_in_sampler
from swift_megatron.rollout.engines.interface import SamplingParams, TurnBatcher
from swift_megatron.types import CompletionOutput, TurnRequest

# Given a reply's tokens so far, says whether to stop it.
Watcher = Callable[[Sequence[int]], bool]
# How long the other ranks wait for a person, whom --ddp_timeout is not meant for.
_PATIENCE = timedelta(days=365)


class Replies:
    """Rank 0 calls `sample` and at last `close`; every other rank calls `follow`. The prefix cache spans the turns."""

    def __init__(self, model: ShardedModel, config: TrainConfig, params: SamplingParams) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._params, self._alone = params, model.topology.layout.world == 1
        self._sampler = built_in_sampler(model, config.model_copy(update={"sampler_max_sequences": 1}))
        # A sampler shows a completion to `stop_length` whenever it has grown. The first replica has rank 0.
        watched = dataclasses.replace(params, stop_length=self._grown)
        self._batcher: TurnBatcher = (
            self._sampler.batcher(watched)
            if isinstance(self._sampler, BuiltInSampler)
            else WholeCallBatcher(self._sampler, watched)
        )
        self._watcher: Watcher | None = None
        self._tickets, self._stopping = 0, False
        self._tokens: Sequence[int] = ()

    def sample(self, request: TurnRequest, watcher: Watcher) -> tuple[CompletionOutput, bool]:
        """The reply, and whether `watcher` stopped it."""
        self._watcher, self._stopping, self._tokens = watcher, False, ()
        output = self._run(self._from_main(request))
        tokens = np.array(self._tokens, np.int32)
        if self._stopping or output is None:
            return CompletionOutput(tokens, np.zeros(len(tokens), np.float32), truncated=True), True
        return output, False

    def follow(self) -> None:
        while request := self._from_main(None):
            self._run(request)
        self._release()

    def close(self) -> None:
        self._from_main(None)
        self._release()

    def _run(self, request: TurnRequest) -> CompletionOutput | None:
        ticket = self._tickets = self._tickets + 1
        self._batcher.add(ticket, request)
        while not (finished := self._batcher.step()):
            if self._from_main(self._stopping):
                self._batcher.cancel(ticket)
                # The cancelled turn leaves its row in the next round, which no watcher is to see.
                self._watcher = None
                self._batcher.step()
                return None
        return finished[ticket]

    def _grown(self, tokens: Sequence[int]) -> int | None:
        length = self._params.stop_length(tokens) if self._params.stop_length else None
        if self._watcher and not self._stopping:
            self._tokens = tokens[:length]
            self._stopping = self._watcher(self._tokens)
        # Several ranks must stop together, between two steps.
        return len(self._tokens) if self._stopping and self._alone else length

    def _from_main(self, value: Any) -> Any:
        values = [value]
        if not self._alone:
            dist.broadcast_object_list(values, src=0, group=self._group)
        return values[0]

    def _release(self) -> None:
        self._batcher.close()
        self._sampler.close()
