"""Serves turns from a sampler that all ranks must run together."""

import asyncio
import dataclasses
import itertools
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from swift_megatron.parallel.collectives import exchange_objects, gather_objects
from swift_megatron.rollout.engines.interface import Request, Sampler, SamplingParams, TurnBatcher
from swift_megatron.types import CompletionOutput, ExpertIndices, Image, RoutedExperts, TurnRequest

# With nothing to decode, the ranks meet this often.
_IDLE_SECONDS = 0.02
# Episodes that got their turns together mostly come back together, so the first waits this long for the next.
_SETTLE_SECONDS = 0.005
_MOST_SETTLES = 64


@dataclass
class _News:
    """What one rank brings to a meeting. It numbers its own turns."""

    asked: dict[int, TurnRequest] = field(default_factory=dict)
    cancelled: list[int] = field(default_factory=list)
    released: list[int] = field(default_factory=list)
    finished: bool = False


class CollectiveEngine:
    """The ranks meet to share the turns that their episodes have asked for, and then run the batcher one step."""

    def __init__(self, batcher: TurnBatcher, host_group: dist.ProcessGroup | None = None) -> None:
        self._batcher, self._host_group = batcher, host_group
        self._changed = threading.Condition()
        self._news, self._numbers = _News(), itertools.count()
        self._futures: dict[int, Future[CompletionOutput]] = {}
        # Each episode's images that all ranks have got. A source may be a whole file, so it is sent once.
        self._images: dict[int, dict[Image, Image]] = {}

    async def generate(self, request: TurnRequest) -> CompletionOutput:
        future: Future[CompletionOutput] = Future()
        with self._changed:
            number = next(self._numbers)
            self._news.asked[number], self._futures[number] = request, future
            self._changed.notify()
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            with self._changed:
                self._futures.pop(number, None)
                self._news.cancelled.append(number)
            raise

    def release(self, episode: int) -> None:
        with self._changed:
            self._news.released.append(episode)

    def serve(self, done: Future[Any]) -> None:
        ranks, own_rank = dist.get_world_size(), dist.get_rank()
        # The episode of every turn in the batcher. A ticket tells which rank asked for it.
        running: dict[int, int] = {}
        try:
            while True:
                everyones = gather_objects(self._take(done, wait=not running), self._host_group)
                if all(news.finished for news in everyones):
                    return
                for rank, news in enumerate(everyones):
                    for number, request in news.asked.items():
                        running[number * ranks + rank] = request.episode
                        self._batcher.add(number * ranks + rank, self._with_sources(request))
                    self._drop(running, {number * ranks + rank for number in news.cancelled}, news.released)
                for ticket, output in self._with_experts_at_askers(self._batcher.step()).items() if running else ():
                    if running.pop(ticket, None) is not None and ticket % ranks == own_rank:
                        self._answer(ticket // ranks, output)
        finally:
            self._batcher.close()

    def _with_experts_at_askers(self, outputs: dict[int, CompletionOutput]) -> dict[int, CompletionOutput]:
        """Routed experts move from the rank that sampled a turn to the one that asked for it."""
        routed = {ticket: each.routed_experts for ticket, each in outputs.items() if each.routed_experts}
        outgoing: dict[int, dict[int, ExpertIndices]] = {}
        for ticket, each in routed.items():
            if each.indices is not None:
                outgoing.setdefault(ticket % dist.get_world_size(), {})[ticket] = each.indices
        for part in exchange_objects(outgoing, self._host_group) if routed else ():
            for ticket, indices in part.items():
                outputs[ticket] = dataclasses.replace(outputs[ticket], routed_experts=RoutedExperts(indices))
        return outputs

    def _take(self, done: Future[Any], *, wait: bool) -> _News:
        with self._changed:
            if wait and not done.done() and self._changed.wait_for(lambda: self._news.asked, _IDLE_SECONDS):
                for _ in range(_MOST_SETTLES):
                    if not self._changed.wait(_SETTLE_SECONDS):
                        break
            news, self._news = self._news, _News()
        news.finished = done.done()
        news.asked = {number: self._without_known_sources(request) for number, request in news.asked.items()}
        return news

    def _without_known_sources(self, request: TurnRequest) -> TurnRequest:
        if not (known := self._images.get(request.episode)):
            return request
        images = (dataclasses.replace(each, source=b"") if each in known else each for each in request.images)
        return dataclasses.replace(request, images=tuple(images))

    def _with_sources(self, request: TurnRequest) -> TurnRequest:
        if not request.images:
            return request
        known = self._images.setdefault(request.episode, {})
        return dataclasses.replace(request, images=tuple(known.setdefault(each, each) for each in request.images))

    def _drop(self, running: dict[int, int], cancelled: set[int], released: list[int]) -> None:
        """An agent may end while a call of its own is still open, so a released episode can have turns too."""
        if cancelled or released:
            for ticket in [ticket for ticket, episode in running.items() if ticket in cancelled or episode in released]:
                del running[ticket]
                self._batcher.cancel(ticket)
        for episode in released:
            self._images.pop(episode, None)
            self._batcher.release(episode)

    def _answer(self, number: int, output: CompletionOutput) -> None:
        with self._changed:
            future = self._futures.pop(number, None)
        if future and future.set_running_or_notify_cancel():
            future.set_result(output)


class WholeCallBatcher:
    """For a sampler that has only `generate`: a step samples all waiting turns to their ends, and caches nothing."""

    def __init__(self, sampler: Sampler, params: SamplingParams) -> None:
        self._sampler, self._params = sampler, params
        self._waiting: dict[int, TurnRequest] = {}

    def add(self, ticket: int, request: TurnRequest) -> None:
        self._waiting[ticket] = request

    def cancel(self, ticket: int) -> None:
        del self._waiting[ticket]

    def step(self) -> dict[int, CompletionOutput]:
        turns, self._waiting = self._waiting, {}
        requests = [
            Request(turn.prompt, 1, turn.seed, turn.max_tokens, turn.routed_from, turn.images)
            for turn in turns.values()
        ]
        params = dataclasses.replace(self._params, max_tokens=max(turn.max_tokens for turn in turns.values()))
        sampled = zip(turns.items(), self._sampler.generate(requests, params), strict=True)
        return {ticket: _within(output, turn.max_tokens) for (ticket, turn), (output,) in sampled}

    def release(self, episode: int) -> None:
        pass

    def close(self) -> None:
        self._waiting = {}


def _within(output: CompletionOutput, limit: int) -> CompletionOutput:
    if len(output.tokens) <= limit:
        return output
    return output.first(limit, truncated=True)
