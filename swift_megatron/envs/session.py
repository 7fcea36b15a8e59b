"""One episode as its player sees it: a way to sample a turn, and a safe way to call users' code."""

import asyncio
import copy
import hashlib
import inspect
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from swift_megatron.data.chat.dialogue import Dialogue, Reply, TurnPrompt
from swift_megatron.data.chat.template import Message, Tools
from swift_megatron.envs.limits import Limits
from swift_megatron.envs.worker import Worker
from swift_megatron.types import CompletionOutput, Sample, Tokens, TurnRequest, row_columns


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
    """

    prompt: TurnPrompt
    output: CompletionOutput
    reply: Reply
    trained: np.ndarray


class Session:
    """Attributes:
    row: A copy of the dataset row: `messages`, `prompt` and its other columns.
    tool_calls: For the logs; the player counts them, and `tool_failures` too.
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
    ) -> None:
        self.sample, self.dialogue, self.limits = sample, dialogue, limits
        self.episode, self.group, self.seed = episode, group, seed
        self.row = row_columns(sample)
        self.tool_calls = self.tool_failures = 0
        self.sampling_seconds = 0.0
        self._sampler, self._worker = sampler, Worker()
        # In the order of the calls, which an agent may make side by side. None until the turn is sampled.
        self._turns: list[Generation | None] = []
        self._first_prompt = self._sampling = 0
        self._sampling_since = 0.0
        self._asked: Counter[bytes] = Counter()
        self._closers: list[Callable[[], Any]] = []

    @property
    def generations(self) -> list[Generation]:
        return [turn for turn in self._turns if turn]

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
    ) -> Generation:
        """Sample the assistant's next turn, or the rest of it if `messages` end with the assistant.

        Raises:
            LimitReached: No turn fits.
        """
        prompt = self.dialogue.prompt(messages, tools, template_arguments or {})
        room = self.room(prompt.tokens)
        self._first_prompt = self._first_prompt or len(prompt.tokens)
        request = TurnRequest(
            self.episode, self.group, prompt.tokens, min(room, max_tokens or room), self._turn_seed(prompt.tokens)
        )
        place = len(self._turns)
        self._turns.append(None)
        output = self.dialogue.cut(await self._sample(request), stop)
        reply = self.dialogue.reply(prompt, output, tools)
        turn = self._turns[place] = Generation(prompt, output, reply, np.ones(len(output.tokens), bool))
        return turn

    def room(self, prompt: Tokens) -> int:
        """The most tokens that a turn behind `prompt` may have. Raises `LimitReached` rather than return 0."""
        return self.limits.room(
            turns=len(self._turns),
            prompt=len(prompt),
            first_prompt=self._first_prompt or len(prompt),
            sampled=sum(len(turn.output.tokens) for turn in self.generations),
        )

    def observation(self, text: str) -> str:
        """The text within `--max_observation_length`. Its start and its end, where errors stand, are kept."""
        limit = self.limits.max_observation_length
        if len(text) <= limit:
            return text
        return (
            f"{text[: limit - limit // 2]}\n[{len(text) - limit} characters left out]\n{text[len(text) - limit // 2 :]}"
        )

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Users' code, sync or async, within `--tool_timeout`. Sync calls of one episode share one thread.

        Raises:
            TimeoutError: It took too long.
        """
        async with asyncio.timeout(self.limits.tool_timeout):
            return await self.call_untimed(function, *args, **kwargs)

    async def call_untimed(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound = partial(function, *args, **kwargs)
        result = bound() if inspect.iscoroutinefunction(function) else await self._worker.run(bound)
        return await result if inspect.isawaitable(result) else result

    def on_close(self, close: Callable[[], Any]) -> None:
        """Have this called after the rewards, however the episode ends."""
        self._closers.append(close)

    async def close(self) -> list[Exception]:
        """Returns what the closers raised."""
        errors = []
        while self._closers:
            try:
                await self.call(self._closers.pop())
            except Exception as error:
                errors.append(error)
        self._worker.close()
        return errors

    async def _sample(self, request: TurnRequest) -> CompletionOutput:
        if not self._sampling:
            self._sampling_since = time.perf_counter()
        self._sampling += 1
        try:
            return await self._sampler.generate(request)
        finally:
            self._sampling -= 1
            if not self._sampling:
                self.sampling_seconds += time.perf_counter() - self._sampling_since

    def _turn_seed(self, prompt: Tokens) -> int:
        """From the prompt rather than the turn's number, so that the order of parallel calls does not matter."""
        digest = hashlib.blake2b(prompt.tobytes(), digest_size=8).digest()
        self._asked[digest] += 1
        entropy = [self.seed, int.from_bytes(digest), self._asked[digest]]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
