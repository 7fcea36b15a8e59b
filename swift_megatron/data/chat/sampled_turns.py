"""Recognises the sampled turns among an episode's messages, and finds whether a prompt still shows them whole.

A template is given a *stand-in* for each: a turn of the same shape whose text is a mark. So what the model wrote,
however odd, plays no part in finding where the turn ends and whether the template has dropped its reasoning.
"""

import json
import os
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from swift_megatron.data.chat.control_tokens import RESERVED, ControlTokens
from swift_megatron.data.chat.prompters import Prompter
from swift_megatron.data.chat.reasoning import CLOSE, OPEN, has_reasoning
from swift_megatron.data.formats.turns import ToolCall, Turn
from swift_megatron.types import Tokens

Key = tuple[str, str, str]


@dataclass(frozen=True, eq=False)
class Context:
    """What a turn is sampled behind. Its texts are escaped.

    Attributes:
        index: The turn's, among the messages.
        outline: The generation prompt up to `opening`, with a stand-in for every sampled turn.
        text: What `tokens` stand for. It has stand-ins only for the turns whose sampled ids they hold.
        opening: The template's own.
        prefill: The rest of the turn's text that `tokens` end in.
    """

    prompter: Prompter
    index: int
    outline: str
    text: str
    tokens: Tokens
    opening: str
    prefill: str = ""


@dataclass(frozen=True, eq=False)
class SampledTurn:
    """Attributes:
    tokens: Without the end token, if one `ended` it.
    escaped: The whole turn's text, from the opening on.
    text: The same, as players see it.
    """

    context: Context
    tokens: Tokens
    ended: bool
    escaped: str
    text: str

    @property
    def sequence(self) -> Tokens:
        return np.concatenate([self.context.tokens, self.tokens])

    def shown_whole(self, stand_in: Turn, number: int, outline: str, *, in_tool_loop: bool) -> bool:
        """Whether `outline` goes on from this turn.

        Between tool calls an empty think block may come or go, as in TRL: the model loses nothing that it wrote.
        """
        start = len(self.context.outline)
        end = outline.rfind(_text_mark(number))
        if end < start or not outline.startswith(self.context.outline):
            return False
        shown = outline[start:end]
        if has_reasoning(stand_in) and _reasoning_mark(number) not in shown:
            return False
        if end_in(outline, stand_in, number, self.context.prompter, ended=self.ended) is None:
            return False
        if in_tool_loop or has_reasoning(stand_in) or not self.context.prompter.knows_reasoning:
            return True
        opening = "".join(self.context.opening.split())
        return "".join(shown.split()).startswith(opening) and (CLOSE in shown) == (CLOSE in self.escaped)

    def shared_with(self, text: str, controls: ControlTokens) -> tuple[int, int]:
        """How many of the sampled tokens `text` starts with, and how many characters they are."""
        ids = self.tokens.tolist()

        def decoded(count: int) -> str:
            return controls.decode(ids[:count], goes_on=True)

        shared = len(os.path.commonprefix([decoded(len(ids)), text]))
        count = bisect_right(range(1, len(ids) + 1), shared, key=lambda count: len(decoded(count))) if shared else 0
        while not text.startswith(decoded(count)):  # The count ends inside a character.
            count -= 1
        return count, len(decoded(count))


def key_of(turn: Turn) -> Key:
    """What stays the same when a message comes back with call ids, string arguments or other outer white space."""
    calls = [[call.name, call.arguments] for call in turn.calls]
    return turn.reasoning.strip(), turn.content.strip(), json.dumps(calls, default=str, sort_keys=True) if calls else ""


def stand_in(turn: Turn, number: int, prompter: Prompter, controls: ControlTokens) -> Turn:
    """It has no text beside its calls, which some templates drop and others move behind the tools' replies."""
    calls = tuple(
        ToolCall(controls.escape(call.name), {"key": _text_mark(number)}, call.id and controls.escape(call.id))
        for call in turn.calls
    )
    content, reasoning = "" if calls else _text_mark(number), ""
    if prompter.knows_reasoning and turn.reasoning.strip():
        reasoning = _reasoning_mark(number)
    elif prompter.knows_reasoning and CLOSE in turn.content:
        content = f"{OPEN}\n{_reasoning_mark(number) * has_reasoning(turn)}\n{CLOSE}\n\n{content}"
    return Turn("assistant", "", calls).with_reasoning(reasoning, content)


def end_in(text: str, turn: Turn, number: int, prompter: Prompter, *, ended: bool) -> int | None:
    """Where the text goes on from the sampled tokens of a stand-in's turn, which is mostly at its end token.

    A turn that has not `ended` also lacks what the template writes between its text and that token.
    """
    before, mark, following = text.rpartition(_text_mark(number))
    if not mark or not (token := prompter.end_of(turn, following)):
        return None
    return len(before + mark) + (token.start() if ended or turn.calls else 0)


def _text_mark(number: int) -> str:
    return f"{RESERVED}t{number}x"


def _reasoning_mark(number: int) -> str:
    return f"{RESERVED}r{number}x"
