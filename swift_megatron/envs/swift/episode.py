"""One episode behind ms-swift's records: a request becomes a sampled turn, and the turn a response."""

import contextlib
import contextvars
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.envs.limits import LimitReached
from swift_megatron.envs.session import Generation, Session
from swift_megatron.envs.swift.images import RequestImages
from swift_megatron.envs.swift.protocol import Messages, records
from swift_megatron.types import CompletionOutput, common_prefix_length

_PLAYING: contextvars.ContextVar["SchedulerEpisode"] = contextvars.ContextVar("episode")
# The loss assumes that every token was drawn as the run's flags say.
_FIXED_SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("n", "num_beams", "stream", "structured_outputs_regex"),
)
_RELAYS: set[Callable[..., Any]] = set()
F = TypeVar("F", bound=Callable[..., Any])


def relay(hook: F) -> F:
    """Marks a built-in async hook that `call`s users' code, so that a time-out names that code and not the hook."""
    _RELAYS.add(hook)
    return hook


class SchedulerError(Exception):
    """A scheduler or an environment broke ms-swift's contract."""


class EpisodeOver(BaseException):
    """A limit leaves no room for a turn. Not an `Exception`, so that a `run` that retries on errors still ends."""


@dataclass(eq=False)
class Turn:
    """`first` is the turn that began the assistant's message, if this one continues it."""

    generation: Generation
    response: Any
    first: "Turn | None" = None

    @property
    def opener(self) -> "Turn":
        return self.first or self


class SchedulerEpisode:
    """Attributes:
    last_round: Whether only the last assistant message is trained where the scheduler gives no mask.
    conversation: The messages of the latest turn, with that turn at their end.
    prompt_length: How many messages stood before the first turn.
    """

    def __init__(
        self, session: Session, tokenizer: Any, config: TrainConfig, settings: Any, *, last_round: bool
    ) -> None:
        self.session, self.tokenizer, self.last_round = session, tokenizer, last_round
        self.turns: list[Turn] = []
        self.conversation: Messages = []
        self.prompt_length = 0
        self._model, self._training_temperature, self._settings = config.model, config.temperature, settings
        self._images = RequestImages(session.dialogue.images)
        self._uncut: set[str] | None = None
        self._texts: dict[tuple[int, ...], str] = {}

    @staticmethod
    def current() -> "SchedulerEpisode":
        """One scheduler serves all episodes, so the task that calls it tells them apart."""
        if (episode := _PLAYING.get(None)) is None:
            raise SchedulerError("the model can be asked only from within an episode")
        return episode

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        token = _PLAYING.set(self)
        try:
            yield
        finally:
            _PLAYING.reset(token)

    async def call(self, hook: Callable[..., Any], *args: Any) -> Any:
        """`Session.call`, with `current` at hand on the episode's thread too."""
        if getattr(hook, "__func__", None) in _RELAYS:
            return await hook(*args)
        if inspect.iscoroutinefunction(hook):
            return await self.session.call(hook, *args)
        context = contextvars.copy_context()
        return await self.session.call(functools.wraps(hook, updated=())(lambda: context.run(hook, *args)))

    def limit_prompt(self) -> None:
        """An environment's first observation takes the place of the row's prompt, so the size limit covers it too."""
        self._images.mark(messages := self.session.prompt_messages())
        self._uncut = _texts(messages)

    async def infer(self, request: Any, settings: Any = None) -> Turn:
        """Raises `EpisodeOver` if no turn fits."""
        settings = settings or self._settings
        self._check(request, settings)
        self._images.take(request.images or ())
        messages = self.readable(request.messages)
        if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("content"):
            # ms-swift 3 marks the place of the next turn with an empty message.
            messages.pop()
        continues = bool(messages) and messages[-1]["role"] == "assistant"
        first = self.turns[-1].opener if continues and self.turns else None
        stop = [settings.stop] if isinstance(settings.stop, str) else settings.stop or ()
        try:
            self._check_growth()
            generation = await self.session.generate(
                messages,
                request.tools or (),
                max_tokens=settings.max_tokens,
                stop=stop,
                template_arguments=getattr(request, "chat_template_kwargs", None),
            )
        except LimitReached as limit:
            if not self.turns:
                raise
            self.session.limit = limit.flag
            raise EpisodeOver from None
        history = messages[:-1] if continues else messages
        if not self.turns:
            self.prompt_length = len(history)
        self.conversation = [*history, {"role": "assistant", "content": generation.reply.text}]
        self.turns.append(Turn(generation, self._response(generation, continues), first))
        return self.turns[-1]

    def readable(self, messages: Sequence[Mapping[str, Any]]) -> Messages:
        """Copies, with text in the place of token ids, marks for images, and observations within their limit."""
        copies = [dict(message) for message in messages]
        self._images.mark(copies)
        if self._uncut is None:
            self._uncut = _texts(copies)
        for message in copies:
            content = message.get("content")
            if message["role"] == "assistant":
                if (ids := _token_ids(content)) is not None:
                    message["content"] = self._text_of_message(ids)
            elif message["role"] != "system" and (text := _text(content)) and text not in self._uncut:
                message["content"] = self.session.observation(text)
                # With its note, a text that was cut is over the limit again.
                self._uncut.add(message["content"])
        return copies

    def text_of(self, turn: Turn, ids: Sequence[int]) -> str:
        """The message with `ids` in the place of the turn's tokens. A later prompt that holds it gets those ids."""
        generation = turn.generation
        sampled = generation.output
        if list(ids) == sampled.tokens.tolist():
            return generation.reply.text
        if not len(ids):
            return generation.prompt.opening
        ended = not sampled.truncated and ids[-1] == sampled.tokens[-1]
        output = CompletionOutput(np.array(ids, np.int32), np.zeros(len(ids), np.float32), not ended)
        return self.session.dialogue.reply(generation.prompt, output, ()).text

    def checked_ids(self, ids: Sequence[Any]) -> list[int]:
        checked = list(map(operator.index, ids))
        if checked and not 0 <= min(checked) <= max(checked) < len(self.tokenizer):
            raise SchedulerError(f"the scheduler gave a token id outside the vocabulary of {len(self.tokenizer)}")
        return checked

    def _text_of_message(self, given: Sequence[int]) -> str:
        ids = tuple(self.checked_ids(given))
        if ids not in self._texts:
            tokens = np.array(ids, np.int32)
            openers = [turn for turn in reversed(self.turns) if turn.first is None]
            turn = max(
                openers, key=lambda each: common_prefix_length(each.generation.output.tokens, tokens), default=None
            )
            self._texts[ids] = self.text_of(turn, ids) if turn else self.tokenizer.decode(ids)
        return self._texts[ids]

    def _check(self, request: Any, settings: Any) -> None:
        if request.audios or request.videos:
            raise SchedulerError("the scheduler added audio or video, and only text and images are supported")
        for name in _FIXED_SETTINGS:
            value, own = getattr(settings, name, None), getattr(self._settings, name, None)
            # A scheduler that spells out training's temperature is still evaluated, at `--eval_temperature`.
            if value not in (None, own) and (name, value) != ("temperature", self._training_temperature):
                raise SchedulerError(
                    f"the scheduler asked for {name}={value!r}, but every turn of this run is sampled with {own!r}. "
                    "Change only max_tokens and stop in a RequestConfig"
                )

    def _check_growth(self) -> None:
        """A scheduler that forgets history never fills the context, so it ends where one that keeps it would."""
        limits = self.session.limits
        sampled = sum(len(turn.generation.output.tokens) for turn in self.turns)
        if limits.max_turns is None and sampled > limits.max_length:
            raise LimitReached("--max_length")

    def _response(self, generation: Generation, continues: bool) -> Any:
        swift, prompt, output, reply = records(), generation.prompt, generation.output, generation.reply
        ids = output.tokens.tolist()
        calls = [
            swift.ChatCompletionMessageToolCall(swift.Function(call["function"]["name"], call["function"]["arguments"]))
            for call in reply.message.get("tool_calls", ())
        ]
        text = reply.text[len(prompt.opening) :] if continues else reply.text
        if continues:
            # The reply is the whole message, and its earlier calls have been seen.
            del calls[: len(self.turns[-1].generation.reply.message.get("tool_calls", ())) if self.turns else 0]
        self.session.tool_calls += len(calls)
        pieces = self.tokenizer.batch_decode([[token] for token in ids])
        logprobs = [
            {"token": piece, "logprob": value} for piece, value in zip(pieces, output.logprobs.tolist(), strict=True)
        ]
        choice = swift.ChatCompletionResponseChoice(
            index=0,
            message=swift.ChatMessage("assistant", text, calls or None),
            finish_reason="length" if output.truncated else "stop",
            logprobs={"content": logprobs},
            token_ids=ids,
        )
        usage = swift.UsageInfo(len(prompt.tokens), len(ids), len(prompt.tokens) + len(ids))
        return swift.ChatCompletionResponse(self._model, [choice], usage, prompt_token_ids=prompt.tokens.tolist())


class InferEngine:
    """A scheduler's `infer_engine`. It is its own `template`, which plugins ask only for the tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = self.processor = tokenizer
        self.template = self.default_template = self.engine = self

    async def infer_async(self, infer_request: Any, request_config: Any = None, **kwargs: Any) -> Any:
        return (await SchedulerEpisode.current().infer(infer_request, request_config)).response

    def _get_response_prefix(self, inputs: Any = None) -> str:
        """For an installed ms-swift's base class. Here a template's opening belongs to the prompt's ids."""
        return ""


def _token_ids(content: Any) -> Sequence[int] | None:
    """ms-swift lets ids stand for the content of an assistant's message."""
    if isinstance(content, dict):
        return content.get("token_ids", content.get("input_ids"))
    return content if isinstance(content, list) and content and isinstance(content[0], int) else None


def _text(content: Any) -> str:
    """Of a string, or of a list of text parts. Other content is for the chat template to judge."""
    if isinstance(content, list):
        parts = [each.get("text") if isinstance(each, dict) else each for each in content]
        return "".join(map(str, parts)) if all(isinstance(each, str) for each in parts) else ""
    return content if isinstance(content, str) else ""


def _texts(messages: Messages) -> set[str]:
    return {_text(each.get("content")) for each in messages}
