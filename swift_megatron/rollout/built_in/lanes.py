"""Decides which sequences each forward pass holds. All ranks of a replica keep the same lanes and decide alike."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from swift_megatron.rollout.interface import PROMPT_SLACK, Request, SamplingParams

T = TypeVar("T")
Moves = list[tuple[int, int]]

# Prompt tokens in one pass, unless a single prompt is longer.
PREFILL_TOKENS = 4096


@dataclass(frozen=True, eq=False)
class Share:
    """The completions of request number `index` that one replica draws."""

    index: int
    request: Request
    members: range


@dataclass(eq=False)
class Answer:
    """A completion in the making. `uniforms` holds the number in (0, 1] that decides each of its tokens."""

    share: Share
    member: int
    uniforms: NDArray[np.float64]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Prefill:
    """Reads new prompts into their `slots`, and draws the first token of all their answers."""

    slots: dict[Share, int]
    answers: list[Answer]


@dataclass(frozen=True)
class Decode:
    """Draws one more token of each answer; answer i is in row i of the cache. With no answers it is filler."""

    slots: dict[Share, int]
    answers: list[Answer]


def deal(requests: Sequence[Request], replicas: int) -> list[list[Share]]:
    """Each replica's shares, longest prompt first. Groups are split only when some replica would have none."""
    order = [index for index, request in enumerate(requests) if request.count]
    order.sort(key=lambda index: -len(requests[index].prompt))
    shares = []
    for place, index in enumerate(order):
        request = requests[index]
        parts = min(request.count, max(1, len(range(place, replicas, len(order)))))
        bounds = [request.count * part // parts for part in range(parts + 1)]
        shares += [Share(index, request, range(*bounds[part : part + 2])) for part in range(parts)]
    return [shares[replica::replicas] for replica in range(replicas)]


class Lane:
    """One batch with its own cache. A pipeline has one lane for each stage, so that no stage waits.

    Attributes:
        rows, prompts: The most answers and prompts that are ever in the cache together.
        width: The most answers to one prompt that are.
    """

    def __init__(self, shares: Sequence[Share], max_sequences: int, params: SamplingParams) -> None:
        counts = [len(share.members) for share in shares] or [1]
        self.rows = min(max_sequences, sum(counts))
        self.width = min(self.rows, max(counts))
        self.prompts = min(len(counts), self.rows, PROMPT_SLACK * -(-self.rows // min(counts)))
        self.longest_prompt = max((len(share.request.prompt) for share in shares), default=1)
        self.finished: list[Answer] = []
        self._params = params
        self._unread = deque(shares)
        self._waiting: deque[Answer] = deque()
        self._running: list[Answer] = []
        self._stored: list[Share] = []

    def next_pass(self) -> Prefill | Decode:
        slots: dict[Share, int] = {}
        room, budget = self.rows - len(self._running), PREFILL_TOKENS
        while self._unread and room > 0 and len(self._stored) < self.prompts:
            budget -= len(self._unread[0].request.prompt)
            if budget < 0 and slots:
                break
            share = self._unread.popleft()
            slots[share] = len(self._stored)
            self._stored.append(share)
            room -= len(share.members)
        if slots:
            return Prefill(slots, [self._start(share, member) for share in slots for member in share.members])
        return Decode({share: slot for slot, share in enumerate(self._stored)}, self._running)

    def record(self, done: Prefill | Decode, tokens: list[int], logprobs: list[float]) -> tuple[Moves, Moves]:
        """Take a pass's draws. Returns the (from, to) copies of answers and of prompts that close the cache's gaps."""
        ended = set()
        for answer, token, logprob in zip(done.answers, tokens, logprobs, strict=True):
            answer.tokens.append(token)
            answer.logprobs.append(logprob)
            if token in self._params.eos_ids or len(answer.tokens) == self._params.max_tokens:
                ended.add(answer)
                self.finished.append(answer)
            elif isinstance(done, Prefill):
                self._waiting.append(answer)
        rows = [None if answer in ended else answer for answer in self._running]
        rows += [None] * (self.rows - len(rows))
        self._running, answer_moves = _close_gaps([answer or self._next_waiting() for answer in rows])
        needed = {answer.share for answer in (*self._running, *self._waiting)}
        self._stored, prompt_moves = _close_gaps([share if share in needed else None for share in self._stored])
        return answer_moves, prompt_moves

    def _start(self, share: Share, member: int) -> Answer:
        generator = np.random.default_rng([share.request.seed, member])
        return Answer(share, member, 1 - generator.random(self._params.max_tokens))

    def _next_waiting(self) -> Answer | None:
        return self._waiting.popleft() if self._waiting else None


def _close_gaps(places: list[T | None]) -> tuple[list[T], Moves]:
    """Move the last items into the gaps before them."""
    taken = [place for place, item in enumerate(places) if item is not None]
    gaps = [place for place in range(len(taken)) if places[place] is None]
    moves = list(zip(reversed(taken), gaps, strict=False))
    for source, target in moves:
        places[target] = places[source]
    return [item for item in places[: len(taken)] if item is not None], moves
