"""Episodes on `vllm serve`: each replica's leader sends its own turns, as they are asked for."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from swift_megatron.errors import RunError
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.stop_requests import AbandonedStep
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.sampling import EngineLimits, turn_as_request
from swift_megatron.rollout.engines.vllm.together import SAMPLE, describe_failure, on_first_rank
from swift_megatron.types import CompletionOutput, TurnRequest

# The ranks meet this often, so that one's failure reaches the others while their episodes go on.
_MEETING_SECONDS = 0.2
# More would only queue in the server, while their time-outs run.
_MOST_TURNS_IN_FLIGHT = 4096


class ServerEngine:
    """A server's failure is raised by `serve`, on every rank. `generate` keeps it from the episode's own code."""

    def __init__(
        self,
        clients: Sequence[Client],
        complete: Callable[[Client, Request, SamplingParams], Awaitable[list[CompletionOutput]]],
        check_weights: Callable[[], None],
        params: SamplingParams,
        limits: EngineLimits,
    ) -> None:
        self._clients, self._complete, self._check_weights = clients, complete, check_weights
        self._params, self._limits = params, limits
        # A turn holds a socket. Half of the process's files are left to its tools and environments.
        self._sockets = asyncio.Semaphore(min(os.sysconf("SC_OPEN_MAX") // 2, _MOST_TURNS_IN_FLIGHT))
        self._failure: Future[str] = Future()

    async def generate(self, request: TurnRequest) -> CompletionOutput:
        """Cancelling it closes the connection, on which vLLM aborts the request."""
        self._limits.check_turn(request)
        # A group stays on one server, whose prefix cache then holds its prompt and its earlier turns.
        client = self._clients[request.group % len(self._clients)]
        try:
            async with self._sockets:
                (output,) = await self._complete(client, *turn_as_request(request, self._params))
        except Exception as error:
            if not self._failure.done():
                self._failure.set_result(str(describe_failure(SAMPLE, error)))
            return await asyncio.Future()
        return output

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
        try:
            on_first_rank(SAMPLE, self._check_weights)
        except RunError as error:
            raise AbandonedStep(str(error)) from error
