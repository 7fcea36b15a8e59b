"""A decode batch that the turns of episodes join and leave while it runs.

A turn's prompt is split as a single turn's text is. What it has of its group's first prompt goes into a slot that the
group's turns share, and the rest leads the sampled tokens in its own row.
"""

import heapq
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swift_megatron.rollout.engines.built_in import scheduler
from swift_megatron.rollout.engines.built_in.prefix_cache import SNAPSHOTS_PER_PROMPT, Places, PrefixCache, Reading
from swift_megatron.rollout.engines.built_in.scheduler import (
    DecodeBatch,
    Move,
    PartialCompletion,
    Prefill,
    PromptEnd,
    RequestPart,
    Round,
    draw_uniforms,
)
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.types import Tokens, TurnRequest, common_prefix_length

# Every pass reads all the weights, so a few turns wait up to this many decode steps for others to share their prefill.
JOIN_STEPS = 4


@dataclass(frozen=True)
class TurnPrefill(Prefill):
    """It has a reading and a row for each completion. `slots` has those prompts that no earlier turn brought."""

    readings: list[Reading] = field(default_factory=list)

    @property
    def prompts(self) -> list[PromptEnd]:
        turns = zip(self.readings, self.completions, strict=True)
        return [PromptEnd(reading.tokens, completion.images, reading.start) for reading, completion in turns]

    @property
    def lengths(self) -> list[int]:
        return [reading.computed for reading in self.readings]


class Kept(NamedTuple):
    """What the prefix cache takes from a finished turn's row: the tokens before position `stop`, and the state."""

    row: int
    stop: int
    places: Places
    snapshot: int | None


@dataclass(frozen=True)
class CacheTraits:
    """What planning must know of the model.

    Attributes:
        pool_tokens: How many tokens of the pool take the memory that decoding needs for a text of the given length.
        window: The shortest sliding window. A row forgets tokens that lie further back.
    """

    pool_tokens: Callable[[int], int]
    window: int | None = None
    recurrent: bool = False


class TurnBatch(DecodeBatch):
    """Attributes:
    kept: What `record` has promised to the prefix cache. It must be copied before any row moves.
    """

    def __init__(self, max_sequences: int, params: SamplingParams, traits: CacheTraits) -> None:
        super().__init__([], max_sequences, params)
        # The caches grow to what the rounds need.
        self.limit = self.limit._replace(rows=max_sequences, completion_length=sys.maxsize)
        self.prefixes = PrefixCache(0, SNAPSHOTS_PER_PROMPT * max_sequences * traits.recurrent)
        self.kept: list[Kept] = []
        self._traits = traits
        # Older episodes go first, so that they end before newer ones can evict their tokens.
        self._queue: list[tuple[int, int]] = []
        self._seniority: dict[int, int] = {}
        self._turns: dict[int, TurnRequest] = {}
        self._tickets: dict[PartialCompletion, int] = {}
        self._first_prompts: dict[int, Tokens] = {}
        self._steps_waited, self._may_wait = 0, False

    def add(self, ticket: int, turn: TurnRequest) -> None:
        self._turns[ticket] = turn
        heapq.heappush(self._queue, (self._seniority.setdefault(turn.episode, ticket), ticket))
        self._first_prompts.setdefault(turn.group, turn.prompt)
        length = len(turn.prompt) + turn.max_tokens
        room = self.limit.rows * self._traits.pool_tokens(length)
        self.prefixes.most_tokens = max(self.prefixes.most_tokens, room, length)

    def cancel(self, ticket: int) -> None:
        """A running turn gives up its row after the next round."""
        self._turns.pop(ticket, None)
        for completion in [each for each, its_ticket in self._tickets.items() if its_ticket == ticket]:
            completion.stopped = True
            del self._tickets[completion]

    def release(self, episode: int) -> None:
        for ticket in [ticket for ticket, turn in self._turns.items() if turn.episode == episode]:
            self.cancel(ticket)
        self._seniority.pop(episode, None)
        self.prefixes.release(episode)

    def take_finished(self) -> dict[int, PartialCompletion]:
        finished = {self._tickets.pop(each): each for each in self.finished if each in self._tickets}
        self.finished = []
        for ticket in finished:
            del self._turns[ticket]
        return finished

    def plan(self, max_steps: int) -> Round:
        self._may_wait = self._steps_waited + max_steps <= JOIN_STEPS
        return super().plan(max_steps)

    def record(
        self, done: Round, first: NDArray[np.float32], decoded: NDArray[np.float32]
    ) -> tuple[list[Move], list[Move]]:
        # The device runs on past a turn's end, so a row may have read more tokens than the turn has.
        read = [each.length_before_decode - 1 + decoded.shape[2] for each in done.running]
        moves = super().record(done, first, decoded)
        self._steps_waited = self._steps_waited + decoded.shape[2] if self._queue else 0
        ended = [(row, each) for row, each in enumerate(done.running) if each.finished and each in self._tickets]
        self.kept = [self._keep(row, each) for row, each in ended if self._is_intact(each, read[row])]
        return moves

    def _is_intact(self, completion: PartialCompletion, read: int) -> bool:
        traits = self._traits
        return read <= (traits.window or read) and (read == len(completion.tokens) - 1 or not traits.recurrent)

    def _keep(self, row: int, completion: PartialCompletion) -> Kept:
        # No pass has read the last token.
        turn, text = self._turns[self._tickets[completion]], completion.text()[:-1]
        return Kept(row, completion.offset, *self.prefixes.extend(text, len(turn.prompt), turn.episode))

    def _next_prefill(self) -> Prefill | None:
        first_row, budget = len(self._running), scheduler.PREFILL_TOKENS
        if self._may_wait and JOIN_STEPS * len(self._queue) < first_row:
            return None
        self.prefixes.start_pass()
        slots: dict[RequestPart, int] = {}
        readings: list[Reading] = []
        while self._queue and len(self._running) < self.limit.rows:
            ticket = self._queue[0][1]
            if turn := self._turns.get(ticket):
                cost = self.prefixes.cost(turn.prompt)
                if cost is None or (readings and cost > budget):
                    break
                budget -= cost
                readings.append(self.prefixes.read(turn.prompt, turn.episode))
                self._start(ticket, turn, slots)
            heapq.heappop(self._queue)
        rows = range(first_row, len(self._running))
        return TurnPrefill(slots, self._running[first_row:], rows, readings) if readings else None

    def _start(self, ticket: int, turn: TurnRequest, new_slots: dict[RequestPart, int]) -> None:
        # With a token of its own, a row has its own recurrent state too.
        shared = turn.prompt[: common_prefix_length(turn.prompt[:-1], self._first_prompts[turn.group][:-1])]
        alike = (each for each in self._stored if each.index == turn.group and len(each.request.prompt) == len(shared))
        if (share := next(alike, None)) is None:
            share = RequestPart(turn.group, Request(shared, 0, 0), range(0))
            new_slots[share] = len(self._stored)
            self._stored.append(share)
        uniforms, lead = draw_uniforms(turn.seed, 0, turn.max_tokens), turn.prompt[len(shared) :]
        self._running.append(
            PartialCompletion(share, 0, uniforms, lead=lead, routed_from=turn.routed_from, images=turn.images)
        )
        self._tickets[self._running[-1]] = ticket
