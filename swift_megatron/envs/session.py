"""One episode as its player sees it: a way to sample a turn, and a safe way to call users' code."""

import asyncio
import copy
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from swift_megatron.data.chat.dialogue import Dialogue, Reply, TurnPrompt
from swift_megatron.data.chat.template import Message, Tools
from swift_megatron.data.formats.media import MARKS
from swift_megatron.envs.calls import Calls
from swift_megatron.envs.limits import LimitReached, Limits
from swift_megatron.types import (
    CompletionOutput,
    ExpertIndices,
    Sample,
    Tokens,
    TurnRequest,
    common_prefix_length,
    row_columns,
)


class TurnSampler(Protocol):
    async def generate(self, request: TurnRequest) -> CompletionOutput:
        """Other episodes go on meanwhile."""

    def release(self, episode: int) -> None:
        """The episode has ended, so its cache can go."""


@dataclass(eq=False)
class Generation:
    """One sampled turn.

    Attributes:
        trained: [n] which of the sampled tokens get a loss. A player may clear some.
        routed_before: The earlier turn that has the routed experts of the prompt's first tokens, and their number.
    """

    prompt: TurnPrompt
    output: CompletionOutput
    reply: Reply
    trained: np.ndarray
    routed_before: "tuple[Generation | None, int]" = (None, 0)

    def routed_experts(self, first: int) -> ExpertIndices:
        """Of the prompt from token `first` on, and of all but the last sampled token."""
        parts: list[ExpertIndices] = []
        turn: Generation | None = self
        stop = len(self.prompt.tokens) + len(self.output.tokens) - 1
        while turn and (stop > first or not parts):
            routed, (turn, start) = turn.output.routed_experts, turn.routed_before
            assert routed and routed.indices is not None
            parts.append(routed.indices[max(first - start, 0) : max(stop - start, 0)])
            stop = min(stop, start)
        return np.concatenate(parts[::-1])


class Session:
    """One episode.

    Attributes:
        row: A copy of the dataset row: `messages`, `prompt` and its other columns.
        tool_calls: For the logs; the player counts them, and `tool_failures` too.
        limit: The flag that cut off the last turn or refused the next. A player that stops at a limit sets it too.
        rolled_back: Whether the player took back the observations that did not fit. To TRL that is no truncation.
        sampler_failure: What the sampler raised. It is the run's failure, whatever the player makes of it.
    """

    def __init__(
        self,
        sample: Sample,
        dialogue: Dialogue,
        sampler: TurnSampler,
        limits: Limits,
        *,
        episode: int,
        group: int,
        seed: int,
        temperature: float | None = None,
    ) -> None:
        self.sample, self.dialogue, self.limits = sample, dialogue, limits
        self.episode, self.group, self.seed, self.temperature = episode, group, seed, temperature
        self.row = row_columns(sample)
        self.tool_calls = self.tool_failures = 0
        self.sampling_seconds = 0.0
        self.limit: str | None = None
        self.rolled_back = False
        self.sampler_failure: Exception | None = None
        self.close_errors: list[Exception] = []
        self._sampler, self._calls = sampler, Calls()
        # In the order of the calls, which an agent may make side by side. None until the turn is sampled.
        self._turns: dict[TurnRequest, Generation | None] = {}
        self._first_prompt = self._sampling = 0
        self._sampling_since = self._sampled_at = 0.0
        self._ended = False
        self._closing: asyncio.Task[None] | None = None
        self._asked: Counter[bytes] = Counter()
        self._closers: list[Callable[[], Any]] = []

    @property
    def generations(self) -> list[Generation]:
        return [turn for turn in self._turns.values() if turn]

    @property
    def truncated(self) -> bool:
        """Whether it ran out of tokens. One that only ran out of turns did not."""
        no_room = self.limit in ("--max_completion_length", "--max_length") and not self.rolled_back
        return self.generations[-1].output.truncated or no_room

    def prompt_messages(self) -> list[Message]:
        """A copy of the row's conversation, for the player to add to."""
        return copy.deepcopy(self.row.get("messages", []))

    async def generate(
        self,
        messages: Sequence[Message],
        tools: Tools = (),
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        template_arguments: Mapping[str, Any] | None = None,
        call: str | None = None,
    ) -> Generation:
        """Sample the assistant's next turn, or the rest of it if `messages` end with the assistant.

        Args:
            call: The tool that the turn must call, or "" for any.

        Raises:
            LimitReached: No turn fits.
        """
        self._require_running()
        prompt = self.dialogue.prompt(messages, tools, template_arguments or {}, call=call)
        room = self.room(prompt.tokens)
        self._first_prompt = self._first_prompt or len(prompt.tokens)
        routed_before = self._routed_before(prompt.tokens)
        request = TurnRequest(
            self.episode,
            self.group,
            prompt.tokens,
            min(room, max_tokens or room),
            self._turn_seed(prompt.tokens),
            routed_before[1],
            prompt.images,
        )
        self._turns[request] = None
        try:
            output = self.dialogue.cut(await self._sample(request), stop)
            self._require_running()
            reply = self.dialogue.reply(prompt, output, tools)
        except BaseException:
            del self._turns[request]
            raise
        turn = self._turns[request] = Generation(
            prompt, output, reply, np.ones(len(output.tokens), bool), routed_before
        )
        cut_off = output.truncated and request.max_tokens == room
        self.limit = self.limits.cut_by(len(prompt.tokens) + room) if cut_off else None
        return turn

    def room(self, prompt: Tokens) -> int:
        """The most tokens that a turn behind `prompt` may have. Raises `LimitReached` rather than return 0."""
        try:
            return self.limits.room(
                turns=len(self._turns),
                prompt=len(prompt),
                first_prompt=self._first_prompt or len(prompt),
                sampled=sum(len(turn.output.tokens) for turn in self.generations),
            )
        except LimitReached as reached:
            self.limit = reached.flag
            raise

    def observation(self, text: str) -> str:
        """The text within `--max_observation_length`. Its start, its end, where errors stand, and its images stay."""
        limit = self.limits.max_observation_length
        if len(text) <= limit:
            return text
        marks = [found for found in MARKS.finditer(text) if found[0] in self.dialogue.images.known]
        left_out = len(text) - sum(len(found[0]) for found in marks) - limit
        if left_out <= 0:
            return text
        start, end = limit - limit // 2, len(text) - limit // 2
        for found in marks:
            start += len(found[0]) * (found.start() < start)
        for found in reversed(marks):
            end -= len(found[0]) * (found.end() > end)
        between = "".join(found[0] for found in marks if start <= found.start() < end)
        return f"{text[:start]}\n[{left_out} characters left out]\n{between}{text[end:]}"

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Users' code, sync or async, within `--tool_timeout`. Sync calls of one episode share one thread.

        Raises:
            CallTimeout: It took too long.
            Exception: What it raised. `SystemExit`, `CancelledError` and the like become a `RuntimeError`.
        """
        return await self._calls.run(partial(function, *args, **kwargs), self.limits.tool_timeout)

    async def call_untimed(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return await self._calls.run(partial(function, *args, **kwargs), None)

    def waiting_for(self) -> tuple[str, float] | None:
        """The function that holds the episode up, and for how many seconds it has. Any thread may ask."""
        if self._sampling or not (calls := list(self._calls.running.copy().values())):
            return None
        name, since = calls[-1]
        return name, time.perf_counter() - max(since, self._sampled_at)

    def on_close(self, close: Callable[[], Any]) -> None:
        """Have this called however the episode ends: at once, or after the rewards if they get its environment."""
        self._closers.append(close)

    def end(self) -> None:
        """No turn counts from here on, not even one that an agent has left running."""
        self._ended = True
        self._sampler.release(self.episode)

    async def close(self) -> list[Exception]:
        """Returns what the closers raised. Each runs once, and to its end even if this call is cancelled."""
        self._closing = self._closing or asyncio.create_task(self._run_closers())
        await asyncio.shield(self._closing)
        return self.close_errors

    async def _run_closers(self) -> None:
        while self._closers:
            try:
                await self.call(self._closers.pop())
            except Exception as error:
                self.close_errors.append(error)
        self._calls.close()

    def _require_running(self) -> None:
        if self._ended:
            raise RuntimeError("the episode has ended")

    async def _sample(self, request: TurnRequest) -> CompletionOutput:
        if not self._sampling:
            self._sampling_since = time.perf_counter()
        self._sampling += 1
        try:
            return await self._sampler.generate(request)
        except LimitReached as reached:
            self.limit = reached.flag
            raise
        except Exception as error:
            self.sampler_failure = error
            raise
        finally:
            self._sampled_at = time.perf_counter()
            self._sampling -= 1
            if not self._sampling:
                self.sampling_seconds += self._sampled_at - self._sampling_since

    def _routed_before(self, prompt: Tokens) -> tuple[Generation | None, int]:
        """Asking for every turn's whole prompt would take room in the square of an episode's length."""
        last = next((turn for turn in reversed(self._turns.values()) if turn), None)
        if last is None or last.output.routed_experts is None:
            return None, 0
        read = np.concatenate([last.prompt.tokens, last.output.tokens])[:-1]
        return last, common_prefix_length(read, prompt[:-1])

    def _turn_seed(self, prompt: Tokens) -> int:
        """From the prompt rather than the turn's number, so that the order of parallel calls does not matter."""
        digest = hashlib.blake2b(prompt.tobytes(), digest_size=8).digest()
        self._asked[digest] += 1
        entropy = [self.seed, int.from_bytes(digest), self._asked[digest]]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
