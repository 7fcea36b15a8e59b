"""A conversation while it is being sampled: messages become the next prompt, and sampled ids become a message."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.conversation import Conversation
from swift_megatron.data.chat.formats import ChatFormats
from swift_megatron.data.chat.rendering import render_prompt
from swift_megatron.data.chat.template import Message, Tools
from swift_megatron.data.formats.turns import parse_turns
from swift_megatron.data.tokenize.stop_words import StopWords
from swift_megatron.types import CompletionOutput, Sample, Tokens

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


@dataclass(frozen=True, eq=False)
class TurnPrompt:
    """The ids that a turn is sampled behind. `opening` is the text at their end that belongs to the turn."""

    tokens: Tokens
    opening: str = ""


@dataclass(frozen=True)
class Reply:
    """A sampled turn, read.

    Attributes:
        text: The opening and all that was sampled but the end token, unparsed.
        message: With `content`, and `reasoning_content` and `tool_calls` if it has any, as transformers parses them.
        parse_error: Why text that looks like a tool call is left in `content`.
    """

    text: str
    message: Message
    parse_error: str | None = None


class Dialogues:
    """What all of a run's conversations share."""

    def __init__(self, config: TrainConfig, tokenizer: Any) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.formats = ChatFormats(tokenizer, config.response_prefix)

    def start(self, sample: Sample) -> "Dialogue":
        return Dialogue(self, sample)


class Dialogue:
    """One episode's. It remembers the ids behind each reply, so that a later prompt can hold them unchanged.

    Attributes:
        row_tools: The schemas in the dataset row's own `tools`.
    """

    def __init__(self, shared: Dialogues, sample: Sample) -> None:
        self._shared, self._tokenizer = shared, shared.tokenizer
        self.row_tools: Tools = ()

    def prompt(self, messages: Sequence[Message], tools: Tools, arguments: Mapping[str, Any]) -> TurnPrompt:
        """For the assistant's next turn, or for the rest of it if `messages` end with the assistant."""
        turns = parse_turns(list(messages), "messages")
        chat = self._shared.formats.for_row(turns, bool(tools))
        rendered = render_prompt(Conversation(chat, turns, tools, arguments), [])
        tokens = self._tokenizer(rendered.text, add_special_tokens=False)["input_ids"]
        return TurnPrompt(np.array(tokens, np.int32), rendered.opening)

    def cut(self, output: CompletionOutput, stop: Sequence[str]) -> CompletionOutput:
        """The turn up to the end of its first stop word, from `--stop_words` or `stop`."""
        words = [*self._shared.config.stop_words, *stop]
        length = StopWords(self._tokenizer, words)(output.tokens.tolist()) if words else None
        return output if length is None else CompletionOutput(output.tokens[:length], output.logprobs[:length], False)

    def reply(self, prompt: TurnPrompt, output: CompletionOutput, tools: Tools) -> Reply:
        tokens = output.tokens.tolist()
        ended = not output.truncated and tokens[-1] in self._tokenizer.all_special_ids
        text = prompt.opening + self._tokenizer.decode(tokens[:-1] if ended else tokens)
        try:
            calls = [{"type": "function", "function": json.loads(body)} for body in _CALL.findall(text)]
        except ValueError as error:
            return Reply(text, {"role": "assistant", "content": text}, str(error))
        if not calls:
            return Reply(text, {"role": "assistant", "content": text})
        return Reply(text, {"role": "assistant", "content": _CALL.sub("", text).strip(), "tool_calls": calls})
