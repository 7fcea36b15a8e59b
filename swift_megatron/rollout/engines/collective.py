"""Serves turns from a sampler that all ranks must run together."""

import asyncio
import dataclasses
import itertools
import threading
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.rollout.engines.interface import Request, Sampler, SamplingParams, TurnBatcher
from swift_megatron.types import CompletionOutput, TurnRequest

# With nothing to decode, the ranks meet this often.
_IDLE_SECONDS = 0.02
# Episodes that got their turns together mostly come back together, so the first waits this long for the next.
_SETTLE_SECONDS = 0.005


class CollectiveEngine:
    """Each round, the ranks share the turns that their episodes have asked for, and then run the batcher one step."""

    def __init__(self, batcher: TurnBatcher) -> None:
        self._batcher = batcher
        self._changed = threading.Condition()
        self._asked: list[tuple[TurnRequest, Future[CompletionOutput]]] = []
        self._released: list[int] = []

    async def generate(self, request: TurnRequest) -> CompletionOutput:
        future: Future[CompletionOutput] = Future()
        with self._changed:
            self._asked.append((request, future))
            self._changed.notify()
        return await asyncio.wrap_future(future)

    def release(self, episode: int) -> None:
        with self._changed:
            self._released.append(episode)

    def serve(self, done: Future[Any]) -> None:
        tickets = itertools.count()
        # Every turn in the batcher, with a future on the rank that asked for it.
        running: dict[int, Future[CompletionOutput] | None] = {}
        try:
            while True:
                finished = done.done()
                asked, released = self._take(wait=not running)
                own = [request for request, _ in asked]
                shares = gather_objects((own, released, finished))
                if all(finished for _, _, finished in shares):
                    return
                for rank, (requests, ended, _) in enumerate(shares):
                    for index, request in enumerate(requests):
                        ticket = next(tickets)
                        running[ticket] = asked[index][1] if rank == dist.get_rank() else None
                        self._batcher.add(ticket, request)
                    for episode in ended:
                        self._batcher.release(episode)
                for ticket, output in self._batcher.step().items() if running else ():
                    future = running.pop(ticket)
                    if future and future.set_running_or_notify_cancel():
                        future.set_result(output)
        finally:
            self._batcher.close()

    def _take(self, *, wait: bool) -> tuple[list[tuple[TurnRequest, Future[CompletionOutput]]], list[int]]:
        with self._changed:
            if wait and self._changed.wait_for(lambda: self._asked, _IDLE_SECONDS):
                while self._changed.wait(_SETTLE_SECONDS):
                    pass
            taken = self._asked, self._released
            self._asked, self._released = [], []
        return taken


class WholeCallBatcher:
    """For a sampler that has only `generate`: a step samples all waiting turns to their ends, and caches nothing."""

    def __init__(self, sampler: Sampler, params: SamplingParams) -> None:
        self._sampler, self._params = sampler, params
        self._waiting: dict[int, TurnRequest] = {}

    def add(self, ticket: int, request: TurnRequest) -> None:
        self._waiting[ticket] = request

    def step(self) -> dict[int, CompletionOutput]:
        waiting, self._waiting, outputs = self._waiting, {}, {}
        for limit in sorted({request.max_tokens for request in waiting.values()}):
            turns = {ticket: request for ticket, request in waiting.items() if request.max_tokens == limit}
            requests = [Request(request.prompt, 1, request.seed) for request in turns.values()]
            sampled = self._sampler.generate(requests, dataclasses.replace(self._params, max_tokens=limit))
            outputs |= {ticket: output for ticket, (output,) in zip(turns, sampled, strict=True)}
        return outputs

    def release(self, episode: int) -> None:
        pass

    def close(self) -> None:
        pass
