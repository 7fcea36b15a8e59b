"""Episodes on `vllm serve`: each replica's leader sends its own turns, as they are asked for."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any

from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.stop_requests import AbandonedStep
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.rollout.engines.vllm.sampling import EngineLimits
from swift_megatron.rollout.engines.vllm.server_requests import ServerRequests
from swift_megatron.rollout.engines.vllm.together import SAMPLE, LoopThread, describe_failure
from swift_megatron.types import CompletionOutput, TurnRequest

# The ranks meet this often, so that one's failure reaches the others while their episodes go on.
_MEETING_SECONDS = 0.2


class ServerEngine:
    """A failure to sample is raised by `serve`, on every rank. `generate` keeps it from the episode's own code."""

    def __init__(
        self, loop: LoopThread, requests: ServerRequests, params: SamplingParams, limits: EngineLimits
    ) -> None:
        self._loop, self._requests, self._params, self._limits = loop, requests, params, limits
        self._failure: Future[str] = Future()

    async def generate(self, request: TurnRequest) -> CompletionOutput:
        self._limits.check_turn(request)
        try:
            output = await self._loop.run(self._requests.turn(request, self._params))
        except Exception as error:
            if not self._failure.done():
                self._failure.set_result(str(describe_failure(SAMPLE, error)))
            return await asyncio.Future()
        return replace(output, versions=None)

    def release(self, episode: int) -> None:
        """vLLM evicts the blocks that were used longest ago."""

    def serve(self, done: Future[Any]) -> None:
        finished: Sequence[bool] = [False]
        while not all(finished):
            wait([done, self._failure], _MEETING_SECONDS, FIRST_COMPLETED)
            own = done.done(), self._failure.result() if self._failure.done() else None
            finished, failures = zip(*gather_objects(own), strict=True)
            if failure := next(filter(None, failures), None):
                raise AbandonedStep(failure)
