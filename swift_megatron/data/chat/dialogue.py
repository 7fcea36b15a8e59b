"""A conversation while it is being sampled: messages become the next prompt, and sampled ids become a message."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.control_tokens import ControlTokens, unescape
from swift_megatron.data.chat.episode_images import EpisodeImages
from swift_megatron.data.chat.formats import ChatFormat, ChatFormats
from swift_megatron.data.chat.history import History, map_strings
from swift_megatron.data.chat.parsers import read_message
from swift_megatron.data.chat.prompters import PlainPrompter, Prompter, TemplatePrompter
from swift_megatron.data.chat.sampled_turns import Context, SampledTurn
from swift_megatron.data.chat.template import Message, Tools, message
from swift_megatron.data.chat.tool_forms import SAMPLE_CALL
from swift_megatron.data.formats.rows import RowParser
from swift_megatron.data.formats.turns import BadRow, Turn, parse_turns
from swift_megatron.data.images.processor import image_processor_of
from swift_megatron.data.tokenize.stop_words import StopWords
from swift_megatron.data.tokenize.tokenizer import text_or_file
from swift_megatron.data.tokenize.tokens import added_ids
from swift_megatron.errors import ConfigError
from swift_megatron.types import CompletionOutput, Image, Sample, Tokens, locate_images

_TOOL_USE = (Turn("assistant", "", (SAMPLE_CALL,)), Turn("tool", ""))
_log = logging.getLogger(__name__)


class BadMessages(ValueError):
    """The messages are no conversation, or the chat template refuses them."""


@dataclass(frozen=True, eq=False)
class TurnPrompt:
    """The ids that a turn is sampled behind. `opening` is the text at their end that belongs to the turn."""

    tokens: Tokens
    opening: str = ""
    context: Context | None = field(default=None, repr=False)
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Reply:
    """A sampled turn, read. Either `message`, or an assistant message that holds `text`, stands for it later.

    Attributes:
        text: The opening and all that was sampled but the end token, unparsed.
        message: With `content`, and `reasoning_content` and `tool_calls` if it has any, as transformers parses them.
        parse_error: Why text that looks like a tool call is left in `content`.
    """

    text: str
    message: Message
    parse_error: str | None = None


class Dialogues:
    """What all of a run's conversations share. `--truncation_strategy left` cuts first prompts to `max_length`."""

    def __init__(self, config: TrainConfig, tokenizer: Any, max_length: int | None = None) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.image_processor = image_processor_of(tokenizer)
        # One that has no tower, although it must read the episodes' tokens.
        self.blind_model: str | None = None
        self.cut_to = (max_length or config.max_length) if config.truncation_strategy == "left" else None
        source = getattr(tokenizer, "untrained_chat_template", None) or tokenizer.chat_template
        self.formats = ChatFormats(tokenizer, config.response_prefix, parses_calls=True, source=source)
        self.controls = ControlTokens(tokenizer, str(source or ""))
        self.system = None if config.system is None else text_or_file(config.system, "system")
        self.stop_words = lru_cache(maxsize=64)(partial(StopWords, tokenizer))
        # A template writes its own BOS.
        self.first_ids = [] if config.use_chat_template else list(added_ids(tokenizer.backend_tokenizer)[0])
        self._saves_tools = False
        if config.use_chat_template:
            # Now, since the rank that saves may play no episode. A scheduler's model keeps its own syntax until needed.
            may_call = config.tools or config.environment_factory or config.agent
            chat = self.formats.for_row(_TOOL_USE, has_tools=True)
            if chat.tools_as_text and (may_call or not chat.replaces_calls):
                self._save_tools_as_text(chat)

    def start(self, sample: Sample) -> "Dialogue":
        return Dialogue(self, sample)

    def check_tools(self, tools: Tools) -> None:
        """Call it before weights load. Raises `ConfigError` if the chat template cannot show these schemas."""
        turns = [Turn("user", "question")]
        try:
            self.prompter(turns, tools, {}).prompt(turns)
        except BadRow as error:
            raise ConfigError(
                f"The chat template cannot show the tools ({error.detail}). Describe each tool and each of its "
                "arguments, or give another template with --chat_template."
            ) from None

    def prompter(self, turns: Sequence[Turn], tools: Tools, arguments: Mapping[str, Any]) -> Prompter:
        config = self.config
        if not config.use_chat_template:
            return PlainPrompter(tools, self.tokenizer.eos_token, config.response_prefix or "")
        chat = self.formats.for_row(turns, bool(tools))
        if chat.tools_as_text and not self._saves_tools:
            self._save_tools_as_text(chat)
        return TemplatePrompter(chat, tools, {**config.template_switches, **arguments})

    def _save_tools_as_text(self, chat: ChatFormat) -> None:
        """Checkpoints save the tokenizer's template, which must render the prompts that were trained."""
        self._saves_tools = True
        self.tokenizer.untrained_chat_template = self.formats.source
        self.tokenizer.chat_template = self.formats.source_to_save(tools_as_text=True)
        if chat.replaces_calls:
            _log.warning(
                "No response template reads this chat template's tool calls, so the model is asked for JSON in "
                "<tool_call> tags. To keep its own syntax, add a response_template to its tokenizer_config.json."
            )


class Dialogue:
    """One episode's. It remembers the ids behind each reply, so that a later prompt can hold them unchanged.

    Attributes:
        row_tools: The schemas in the dataset row's own `tools`.
        images: The row's, and those that have come since.
    """

    def __init__(self, shared: Dialogues, sample: Sample) -> None:
        self._shared, self._controls = shared, shared.controls
        row, columns = RowParser(dict(sample.columns), "prompt", {}), sample.columns
        self.row_tools: Tools = row.tools()
        self._row_arguments = row.template_arguments()
        self.images = EpisodeImages(
            shared.image_processor, sample.images, shared.config.allowed_local_media_path, shared.blind_model
        )
        self._row_turns = self.images.marked(parse_turns(columns.get("messages") or [], "messages"))
        prompt = columns.get("prompt")
        has_prefill = isinstance(prompt, list) and len(prompt) > len(self._row_turns) > 0
        self._row_prefill = parse_turns(columns["prompt"][-1:], "prompt") if has_prefill else []
        given = [*self._row_turns, *self._row_prefill, *([Turn("system", shared.system)] if shared.system else [])]
        self._history = History(self._controls, given, shared.first_ids, self._encode)
        self._cut_off: list[Tokens] = []

    def prompt(
        self, messages: Sequence[Message], tools: Tools, arguments: Mapping[str, Any], call: str | None = None
    ) -> TurnPrompt:
        """For the assistant's next turn, or for the rest of it if `messages` end with the assistant.

        With `call`, a new turn is opened as a tool call, up to the end of that name, which may be empty.

        Raises:
            BadMessages: With the cause.
            BadImage: Likewise.
        """
        try:
            turns = self._completed(self.images.marked(parse_turns(list(messages), "messages")))
            shown = [tool if tool in self.row_tools else map_strings(self._controls.escape, tool) for tool in tools]
            arguments = self._row_arguments | map_strings(self._controls.escape, dict(arguments))
            prompter = self._shared.prompter(turns, shown, arguments)
            context = self._history.context(turns, prompter, call)
        except BadRow as error:
            reason = error.reason.replace("the row", "them")
            raise BadMessages(
                f"The messages give no prompt: {reason}{f' ({error.detail})' * bool(error.detail)}."
            ) from None
        opening = unescape(context.opening + context.prefill)
        tokens = self._fitted(context.tokens, turns)
        images = dict.fromkeys(image for image, _ in locate_images(tokens, list(self.images.known.values())))
        return TurnPrompt(tokens, opening if opening.strip() else "", context, tuple(images))

    def cut(self, output: CompletionOutput, stop: Sequence[str]) -> CompletionOutput:
        """The turn up to the end of its first stop word, from `--stop_words` or `stop`."""
        words = tuple(filter(None, (*self._shared.config.stop_words, *stop)))
        length = self._shared.stop_words(words)(output.tokens.tolist()) if words else None
        return output if length is None else output.first(length, truncated=False)

    def reply(self, prompt: TurnPrompt, output: CompletionOutput, tools: Tools) -> Reply:
        """Read a turn, and remember its ids. They need not be sampled ones; of equal turns the latest counts."""
        turn, end = self._sampled(prompt, output.tokens, may_end=not output.truncated)
        context, error = turn.context, None
        before = context.text.removesuffix(context.prefill)
        opening = context.opening if prompt.opening else ""
        try:
            parsed = read_message(context.prompter.parser, before, opening, turn.escaped[len(opening) :], end, tools)
            parsed = map_strings(unescape, parsed)
        except ValueError as cause:
            parsed, error = message("assistant", self._without_special(turn)), unescape(str(cause))
        calls = parsed.get("tool_calls")
        texts = turn.text, turn.text.removeprefix(unescape(context.opening)), self._without_special(turn)
        forms = [parsed, *(message("assistant", text, tool_calls=each) for text in texts for each in (None, calls))]
        self._history.add(turn, [parse_turns(form, "reply")[0] for form in forms])
        return Reply(turn.text, parsed, error)

    def _encode(self, escaped: str, after: Tokens) -> Tokens:
        processor, encode = self._shared.image_processor, partial(self._controls.encode, after=after)
        if processor is None:
            return encode(escaped)
        # Only an image may have the placeholder's id, whoever spells it.
        escaped = escaped.replace(processor.family.placeholder, self._controls.escape(processor.family.placeholder))
        return processor.encode(escaped, self.images.known.values(), encode)

    def _sampled(self, prompt: TurnPrompt, tokens: Tokens, *, may_end: bool) -> tuple[SampledTurn, str]:
        """The turn, and its end token if it has one."""
        context, controls = prompt.context, self._controls
        assert context, "The prompt is not from this dialogue."
        end = controls.spellings.get(int(tokens[-1]), "") if may_end and len(tokens) else ""
        if end and end not in context.prompter.stops:
            # A stop word may be a special token that closes a call, and is then part of the turn.
            is_word = end in self._shared.config.stop_words and end != self._shared.tokenizer.eos_token
            end = "" if is_word or end not in controls.special else end
        tokens = tokens[:-1] if end else tokens
        opening = context.opening + context.prefill if prompt.opening else ""
        escaped = opening + controls.decode(tokens.tolist(), goes_on=bool(opening))
        return SampledTurn(context, tokens, bool(end), escaped, unescape(escaped)), end

    def _without_special(self, turn: SampledTurn) -> str:
        special = self._controls.special
        return unescape(self._controls.pattern.sub(lambda found: found[0] * (found[0] not in special), turn.escaped))

    def _completed(self, turns: list[Turn]) -> list[Turn]:
        """With `--system`, and with the row's prefill behind the row's prompt."""
        if not turns:
            raise BadRow("there are none")
        if self._shared.system is not None and turns[0].role != "system":
            turns = [Turn("system", self._shared.system), *turns]
        row = self._row_turns
        if self._row_prefill and turns[:-1] == row[:-1] and turns[-1].content.startswith(row[-1].content):
            return [*turns, *self._row_prefill]
        return turns

    def _fitted(self, tokens: Tokens, turns: Sequence[Turn]) -> Tokens:
        """Later prompts lose the same start as the first one did, so that they still go on from it."""
        if (limit := self._shared.cut_to) is None:
            return tokens
        for start in self._cut_off:
            if len(start) < len(tokens) and np.array_equal(tokens[: len(start)], start):
                return tokens[len(start) :]
        if len(tokens) <= limit or self._history.has_sampled(turns[:-1]):
            return tokens
        processor, start = self._shared.image_processor, tokens[:-limit]
        if processor and self.images.known and ((start < 0) | np.isin(start, processor.frame_ids)).any():
            return tokens  # No image is cut off. The prompt is then too long to be played.
        self._cut_off.append(tokens[:-limit])
        return tokens[-limit:]
