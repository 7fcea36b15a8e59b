"""Servers for asynchronous training, where rank 0 sends every request and the weights while the trainer works."""

from collections.abc import Coroutine
from typing import Any, TypeVar

from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.rollout.engines.vllm.sampling import EngineLimits
from swift_megatron.rollout.engines.vllm.server_requests import ServerRequests
from swift_megatron.rollout.engines.vllm.together import SAMPLE, LoopThread, abandoning_the_step, describe_failure
from swift_megatron.rollout.engines.vllm.weight_sync.keeper import WeightKeeper
from swift_megatron.rollout.engines.vllm.weight_sync.transfer import SYNC, Transfer
from swift_megatron.types import CompletionOutput, TurnRequest

T = TypeVar("T")


class BackgroundServers:
    """A `BackgroundSampler`. Both modes are one here: `load` carries over whichever requests are open."""

    def __init__(
        self, loop: LoopThread, transfer: Transfer, keeper: WeightKeeper, requests: ServerRequests, limits: EngineLimits
    ) -> None:
        self._loop, self._transfer, self._keeper, self._requests = loop, transfer, keeper, requests
        self._limits = limits

    def capture(self, version: int) -> None:
        with abandoning_the_step():
            self._transfer.capture(version)

    async def load(self, version: int) -> None:
        await self._run(SYNC, self._keeper.load(version))

    async def complete(self, request: Request, params: SamplingParams) -> list[CompletionOutput]:
        return await self._run(SAMPLE, self._requests.complete(request, params))

    async def turn(self, request: TurnRequest, params: SamplingParams) -> CompletionOutput:
        self._limits.check_turn(request)
        return await self._run(SAMPLE, self._requests.turn(request, params))

    async def _run(self, action: str, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await self._loop.run(work)
        except Exception as error:
            raise describe_failure(action, error) from error
