"""Decides which sequences each forward pass holds. All ranks of a replica keep the same batches and decide alike."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from swift_megatron.rollout.engines.built_in.shapes import DecodeShape
from swift_megatron.rollout.engines.interface import PROMPT_SLACK, Request, SamplingParams
from swift_megatron.types import ExpertIndices, Image, Tokens

T = TypeVar("T")

# Prompt tokens in one pass, unless a single prompt is longer.
PREFILL_TOKENS = 4096


class Move(NamedTuple):
    """A copy of `length` cached tokens from one slot to another."""

    source: int
    target: int
    length: int


class PromptEnd(NamedTuple):
    """A whole prompt, of which a prefill computes the tokens from `start` on."""

    tokens: Tokens
    images: tuple[Image, ...]
    start: int = 0


@dataclass(frozen=True, eq=False)
class RequestPart:
    """The completions of request number `index` that one replica samples."""

    index: int
    request: Request
    members: range


def draw_uniforms(seed: int, member: int, count: int) -> NDArray[np.float64]:
    """The number in (0, 1] that decides each token of a completion. The first ones do not depend on `count`."""
    return 1 - np.random.default_rng([seed, member]).random(count)


@dataclass(eq=False)
class PartialCompletion:
    """Attributes:
    uniforms: One for each token that it may have.
    stopped: Set by an end token or a stop word.
    lead: The end of a turn's prompt, after the shared part. It comes first in the completion's row of the cache.
    experts: For router replay, this rank's indices of the text from token `routed_from` on, in pieces.
    images: Those of the whole prompt.
    rope_shift: What a sampled token adds to its index to get its rotary position.
    """

    share: RequestPart
    member: int
    uniforms: NDArray[np.float64]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False
    lead: Tokens = field(default_factory=lambda: np.zeros(0, np.int32))
    experts: list[ExpertIndices] = field(default_factory=list)
    routed_from: int = 0
    images: tuple[Image, ...] = ()
    rope_shift: int = 0

    @classmethod
    def start(cls, share: RequestPart, member: int, params: SamplingParams) -> "PartialCompletion":
        request = share.request
        uniforms = draw_uniforms(request.seed, member, request.max_tokens or params.max_tokens)
        return cls(share, member, uniforms, images=request.images)

    def text(self) -> Tokens:
        """The whole prompt and the tokens so far."""
        return np.concatenate([self.share.request.prompt, self.lead, np.array(self.tokens, np.int32)])

    def routed_experts(self) -> ExpertIndices:
        """Up to the last token, which no pass should have read: the device runs on past a completion's end."""
        return np.concatenate(self.experts)[: len(self.text()) - 1 - self.routed_from]

    @property
    def offset(self) -> int:
        """The place in its row of the token that the next decode step reads."""
        return len(self.lead) + self.length_before_decode - 1

    @property
    def length_before_decode(self) -> int:
        """A new completion has its first token by then, although the host has not read it."""
        return max(1, len(self.tokens))

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.tokens) == len(self.uniforms)

    def extend(self, tokens: list[int], logprobs: list[float], params: SamplingParams) -> None:
        """Take the tokens up to the completion's end. The device ran on without knowing of it."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            if self.finished:
                break
            self.tokens.append(token)
            self.logprobs.append(logprob)
            self.stopped = token in params.eos_ids
        if params.stop_length and (length := params.stop_length(self.tokens)) is not None:
            del self.tokens[length:], self.logprobs[length:]
            self.stopped = True


@dataclass(frozen=True)
class Prefill:
    """Reads new prompts into their `slots` and samples the first token of all their completions.

    The first of these take `rows` of the batch and the others wait. With no slots the pass is filler.
    """

    slots: dict[RequestPart, int] = field(default_factory=dict)
    completions: list[PartialCompletion] = field(default_factory=list)
    rows: range = range(0)

    @property
    def prompts(self) -> list[PromptEnd]:
        return [PromptEnd(share.request.prompt, share.request.images) for share in self.slots]

    @property
    def lengths(self) -> list[int]:
        return [len(share.request.prompt) for share in self.slots]


class RoundSize(NamedTuple):
    """What replicas that share experts must agree on. The last five describe the batch before its first step."""

    prefills: int
    prefill_tokens: int
    steps: int
    rows: int
    prompts: int
    width: int
    prompt_length: int
    completion_length: int

    @property
    def passes(self) -> int:
        return self.prefills + self.steps

    def decode_shape(self, longest_row: int) -> DecodeShape:
        reached = min(self.completion_length + self.steps - 1, longest_row)
        return DecodeShape(self.rows, self.prompts, self.width, self.prompt_length, reached)


@dataclass(frozen=True)
class Round:
    """The passes between two reads by the host: the prefills, then `steps` decode steps of `running`, row by row."""

    prefills: list[Prefill]
    steps: int
    running: list[PartialCompletion]
    slots: dict[RequestPart, int]

    def starts(self) -> list[tuple[slice, int]]:
        """Each run of rows that has yet to read a token after one prompt, and that prompt's slot."""
        owners = [self.slots[each.share] if each.offset == 0 else None for each in self.running]
        runs = ((slot, list(rows)) for slot, rows in itertools.groupby(range(len(owners)), owners.__getitem__))
        return [(slice(rows[0], rows[-1] + 1), slot) for slot, rows in runs if slot is not None]

    def size(self) -> RoundSize:
        owners = [self.slots[completion.share] for completion in self.running] or [0]
        return RoundSize(
            prefills=len(self.prefills),
            prefill_tokens=max((sum(prefill.lengths) for prefill in self.prefills), default=0),
            steps=self.steps,
            rows=len(owners),
            prompts=max(owners) + 1,
            width=int(np.bincount(owners).max()),
            prompt_length=max([1, *(len(share.request.prompt) for share in self.slots)]),
            completion_length=max((completion.offset + 1 for completion in self.running), default=1),
        )


def partition(requests: Sequence[Request], replicas: int) -> list[list[RequestPart]]:
    """Each replica's shares, longest prompt first. Groups are split only when some replica would have none."""
    order = [index for index, request in enumerate(requests) if request.count]
    order.sort(key=lambda index: -len(requests[index].prompt))
    shares = []
    for place, index in enumerate(order):
        request = requests[index]
        parts = min(request.count, max(1, len(range(place, replicas, len(order)))))
        bounds = [request.count * part // parts for part in range(parts + 1)]
        shares += [RequestPart(index, request, range(*bounds[part : part + 2])) for part in range(parts)]
    return [shares[replica::replicas] for replica in range(replicas)]


class DecodeBatch:
    """Completions that are decoded together. A pipeline has one batch for each stage, so that no stage waits.

    Attributes:
        limit: The most that the batch ever holds.
    """

    def __init__(self, shares: Sequence[RequestPart], max_sequences: int, params: SamplingParams) -> None:
        counts = [len(share.members) for share in shares] or [1]
        rows = min(max_sequences, sum(counts))
        self.limit = DecodeShape(
            rows=rows,
            prompts=min(len(counts), rows, PROMPT_SLACK * -(-rows // min(counts))),
            width=min(rows, max(counts)),
            prompt_length=max((len(share.request.prompt) for share in shares), default=1),
            completion_length=params.max_tokens,
        )
        self.params = params
        self.finished: list[PartialCompletion] = []
        self._unread = deque(shares)
        self._waiting: deque[PartialCompletion] = deque()
        self._running: list[PartialCompletion] = []
        self._stored: list[RequestPart] = []

    def plan(self, max_steps: int) -> Round:
        """The next round. Its prefills count as one step, so with `max_steps` 1 the host reads after every pass."""
        prefills: list[Prefill] = []
        while len(prefills) < max_steps and (prefill := self._next_prefill()):
            prefills.append(prefill)
        left = max((len(each.uniforms) - each.length_before_decode for each in self._running), default=0)
        slots = {share: slot for slot, share in enumerate(self._stored)}
        return Round(prefills, min(max_steps - bool(prefills), left), self._running, slots)

    def record(
        self, done: Round, first: NDArray[np.float32], decoded: NDArray[np.float32]
    ) -> tuple[list[Move], list[Move]]:
        """Take a round's samples, and return the moves of completions and of prompts that close the cache's gaps.

        Args:
            first: [2, new completions] tokens and log-probs from the prefills.
            decoded: [2, running completions, steps] from the decode steps.
        """
        new = [completion for prefill in done.prefills for completion in prefill.completions]
        self._extend(new, first[:, :, None])
        self._extend(done.running, decoded)
        self.finished += [each for each in (*self._running, *self._waiting) if each.finished]
        self._waiting = deque(each for each in self._waiting if not each.finished)
        rows = [None if each.finished else each for each in self._running]
        rows += [None] * (self.limit.rows - len(rows))
        self._running, moved_rows = _close_gaps([each or self._next_waiting() for each in rows])
        needed = {each.share for each in (*self._running, *self._waiting)}
        self._stored, moved_slots = _close_gaps([share if share in needed else None for share in self._stored])
        return (
            [Move(source, target, self._running[target].offset) for source, target in moved_rows],
            [Move(source, target, len(self._stored[target].request.prompt)) for source, target in moved_slots],
        )

    def _extend(self, completions: list[PartialCompletion], samples: NDArray[np.float32]) -> None:
        if samples.size:
            rows = zip(completions, samples[0].astype(int).tolist(), samples[1].tolist(), strict=True)
            for completion, tokens, logprobs in rows:
                completion.extend(tokens, logprobs, self.params)

    def _next_prefill(self) -> Prefill | None:
        slots: dict[RequestPart, int] = {}
        completions: list[PartialCompletion] = []
        first_row, budget = len(self._running), PREFILL_TOKENS
        room = self.limit.rows - first_row
        while self._unread and len(completions) < room and len(self._stored) < self.limit.prompts:
            budget -= len(self._unread[0].request.prompt)
            if budget < 0 and slots:
                break
            share = self._unread.popleft()
            slots[share] = len(self._stored)
            self._stored.append(share)
            completions += [PartialCompletion.start(share, member, self.params) for member in share.members]
        self._running += completions[:room]
        self._waiting += completions[room:]
        return Prefill(slots, completions, range(first_row, len(self._running))) if slots else None

    def _next_waiting(self) -> PartialCompletion | None:
        return self._waiting.popleft() if self._waiting else None


def _close_gaps(places: list[T | None]) -> tuple[list[T], list[tuple[int, int]]]:
    """Move the last items into the gaps before them."""
    taken = [place for place, item in enumerate(places) if item is not None]
    gaps = [place for place in range(len(taken)) if places[place] is None]
    moves = list(zip(reversed(taken), gaps, strict=False))
    for source, target in moves:
        places[target] = places[source]
    return [item for item in places[: len(taken)] if item is not None], moves
