"""Episodes on colocated vLLM engines: turns join the running batch between its steps."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from swift_megatron.rollout.engines.collective import CollectiveEngine
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.rollout.engines.vllm.process_state import VllmProcessState
from swift_megatron.rollout.engines.vllm.sampling import (
    EngineLimits,
    read_engine_output,
    sampling_options,
    turn_as_request,
)
from swift_megatron.rollout.engines.vllm.together import SAMPLE, on_every_rank
from swift_megatron.types import CompletionOutput, TurnRequest

# Of the engines, between two meetings of all ranks. A new turn waits for at most this many.
_STEPS_IN_A_ROUND = 8


class VllmBatcher:
    """A `TurnBatcher`. A group stays on one engine, whose prefix cache then holds its prompt and its earlier turns.

    vLLM is called only in `step`, where a failure on one rank reaches all, and in `close`.
    """

    def __init__(
        self, llm_engine: Any, engine_ranks: int, state: VllmProcessState, params: SamplingParams, limits: EngineLimits
    ) -> None:
        self._llm_engine, self._state, self._params, self._limits = llm_engine, state, params, limits
        self._engine_ranks = engine_ranks
        # This engine's turns by ticket: those that it has yet to get, and those that it has.
        self._waiting: dict[int, TurnRequest] = {}
        self._running: dict[int, TurnRequest] = {}
        self._cancelled: list[int] = []

    def add(self, ticket: int, request: TurnRequest) -> None:
        if request.group % (dist.get_world_size() // self._engine_ranks) == dist.get_rank() // self._engine_ranks:
            self._waiting[ticket] = request

    def cancel(self, ticket: int) -> None:
        self._waiting.pop(ticket, None)
        if self._running.pop(ticket, None):
            self._cancelled.append(ticket)

    def release(self, episode: int) -> None:
        """vLLM evicts the blocks that were used longest ago."""

    def step(self) -> dict[int, CompletionOutput]:
        by_engine = on_every_rank(SAMPLE, self._step)[:: self._engine_ranks]
        return {ticket: output for ended in by_engine for ticket, output in ended.items()}

    def close(self) -> None:
        self._cancelled += self._running
        self._waiting, self._running = {}, {}
        with self._state.active(beside_episodes=True):
            self._abort_cancelled()

    def _abort_cancelled(self) -> None:
        cancelled, self._cancelled = self._cancelled, []
        if cancelled:
            self._llm_engine.abort_request(list(map(str, cancelled)))

    def _step(self) -> dict[int, CompletionOutput]:
        waiting, self._waiting, ended = self._waiting, {}, {}
        with self._state.active(beside_episodes=True):
            self._abort_cancelled()
            for ticket, turn in waiting.items():
                self._submit(ticket, turn)
            for _ in range(_STEPS_IN_A_ROUND):
                for result in self._llm_engine.step() if self._running else ():
                    ticket = int(result.request_id)
                    request, params = turn_as_request(self._running.pop(ticket), self._params)
                    (ended[ticket],) = read_engine_output(result, request, params, self._limits)
        return ended

    def _submit(self, ticket: int, turn: TurnRequest) -> None:
        import vllm
        from vllm.sampling_params import RequestOutputKind

        options = sampling_options(*turn_as_request(turn, self._params), self._limits)
        params = vllm.SamplingParams(**options, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
        self._llm_engine.add_request(str(ticket), self._limits.engine_prompt(turn), params)
        self._running[ticket] = turn


class ColocatedEngine(CollectiveEngine):
    """`awake` gives vLLM the GPU, once for the whole rollout."""

    def __init__(
        self, batcher: VllmBatcher, limits: EngineLimits, awake: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__(batcher)
        self._limits, self._awake = limits, awake

    async def generate(self, request: TurnRequest) -> CompletionOutput:
        self._limits.check_turn(request)
        return await super().generate(request)

    def serve(self, done: Future[Any]) -> None:
        with self._awake():
            super().serve(done)
