"""Writes an episode's turns as the text of a prompt, with a chat template or without one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from swift_megatron.data.chat.conversation import Conversation
from swift_megatron.data.chat.formats import ChatFormat
from swift_megatron.data.chat.parsers import FallbackParser, ReplyParser
from swift_megatron.data.chat.reasoning import reasoning_block, visible_text
from swift_megatron.data.chat.rendering import render_plain_prompt
from swift_megatron.data.chat.template import MARK, Tools, token_pattern
from swift_megatron.data.formats.tools import tools_as_text
from swift_megatron.data.formats.turns import ToolCall, Turn

_CALLING = Turn("assistant", "", (ToolCall(MARK, {}),))


class Prompter(Protocol):
    """Attributes:
    stops: The tokens that end a sampled turn.
    knows_reasoning: Whether it treats reasoning as anything but content.
    """

    parser: ReplyParser
    stops: frozenset[str]
    knows_reasoning: bool

    def prompt(self, turns: Sequence[Turn]) -> tuple[str, str]:
        """The generation prompt up to its opening, and the opening."""

    def prefill(self, turns: Sequence[Turn]) -> str:
        """The last turn, left open, as it follows the opening."""

    def call_opening(self, turns: Sequence[Turn]) -> str:
        """What follows the opening in a turn that only calls a tool, up to the tool's name."""

    def end_of(self, turn: Turn, following: str) -> re.Match[str] | None:
        """The token that ends an earlier turn, in the text that follows its content or its last call's arguments."""


class TemplatePrompter:
    def __init__(self, chat: ChatFormat, tools: Tools, arguments: Mapping[str, Any]) -> None:
        self._chat, self._tools, self._arguments = chat, tools, arguments
        self.parser, self.stops = chat.parser, chat.endings.stops
        self.knows_reasoning = bool(chat.reasoning.key or chat.reasoning.has_tags)

    def prompt(self, turns: Sequence[Turn]) -> tuple[str, str]:
        conversation = self._conversation(turns)
        text = conversation.prompt(len(turns))
        opening = conversation.opening(text)
        return text.removesuffix(opening), opening

    def prefill(self, turns: Sequence[Turn]) -> str:
        last = len(turns) - 1
        conversation = self._conversation([*turns[:last], replace(turns[last], prefill=len(turns[last].content))])
        return conversation.prefill(last, conversation.prompt(last))

    def call_opening(self, turns: Sequence[Turn]) -> str:
        conversation, last = self._conversation([*turns, _CALLING]), len(turns)
        return conversation.completion(last, conversation.prompt(last), []).partition(MARK)[0]

    def end_of(self, turn: Turn, following: str) -> re.Match[str] | None:
        endings = self._chat.endings
        if not endings.of_turn(turn).earlier:
            return None if turn.calls else re.match("", following)
        return token_pattern([*self.stops, endings.text.earlier, endings.call.earlier]).search(following)

    def _conversation(self, turns: Sequence[Turn]) -> Conversation:
        shown = turns if self.knows_reasoning else list(map(_with_reasoning_in_content, turns))
        return Conversation(self._chat, shown, self._tools, self._arguments)


class PlainPrompter:
    """For `--use_chat_template false`."""

    parser: ReplyParser = FallbackParser()
    knows_reasoning = False

    def __init__(self, tools: Tools, eos_token: str, prefix: str) -> None:
        self._tools, self._eos, self._prefix = tools, eos_token, prefix
        self.stops = frozenset([eos_token])

    def prompt(self, turns: Sequence[Turn]) -> tuple[str, str]:
        text = render_plain_prompt(turns, self._tools, self._eos, self._prefix).text
        return text.removesuffix(self._prefix), self._prefix

    def prefill(self, turns: Sequence[Turn]) -> str:
        return turns[-1].content.removeprefix(self._prefix)

    def call_opening(self, turns: Sequence[Turn]) -> str:
        return tools_as_text([_CALLING], (), calls=True, replies=True, system=True)[0].content.partition(MARK)[0]

    def end_of(self, turn: Turn, following: str) -> re.Match[str] | None:
        return re.search(re.escape(self._eos), following)


def _with_reasoning_in_content(turn: Turn) -> Turn:
    """A response template may take a think block out of the content where the chat template has no place for it."""
    return turn.with_reasoning("", reasoning_block(turn) + visible_text(turn)) if turn.reasoning else turn
