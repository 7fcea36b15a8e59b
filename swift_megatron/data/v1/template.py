"""Conversations, as format 1 rendered them: once, with the answers found by marks round the other turns."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from swift_megatron.data.formats.tools import tools_as_text, with_call_ids
from swift_megatron.data.formats.turns import BadRow, ToolCall, Turn
from swift_megatron.errors import ConfigError

# Noncharacters, which Unicode reserves for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARK = re.compile(f"([{_OPEN}{_CLOSE}])(\\d+);")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*$")
# Llama 3.2 prints today's date, so a run resumed tomorrow would see other tokens. This is its template's own default.
_TODAY = date(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
Spans = Sequence[tuple[int, int]]
Tools = list[dict[str, Any]]


@dataclass(frozen=True)
class Rendered:
    """A conversation as text.

    Attributes:
        spans: For each assistant turn in order, the characters from its start to after its end token.
    """

    text: str
    spans: Spans = ()


class ChatTemplate:
    def __init__(self, tokenizer: Any, enable_thinking: bool | None) -> None:
        self._tokenizer = tokenizer
        self._arguments = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._headers: dict[tuple[bool, str], str] = {}

    def render_prompt(self, turns: Sequence[Turn], tools: Tools, arguments: Mapping[str, Any]) -> Rendered:
        turns, tools = self._fit_tools(turns, tools)
        text = self._apply([turn.as_message() for turn in turns], tools, arguments, generation_prompt=True)
        return Rendered(text)

    def render(self, turns: Sequence[Turn], tools: Tools, arguments: Mapping[str, Any]) -> Rendered:
        turns, tools = self._fit_tools(turns, tools)
        messages = [turn.as_message() for turn in turns]
        text = self._apply(messages, tools, arguments)
        spans = self._lone_answer(turns, text, tools, arguments) or self._find_answers(messages, text, tools, arguments)
        return Rendered(text, spans)

    def _lone_answer(self, turns: Sequence[Turn], text: str, tools: Tools, arguments: Mapping[str, Any]) -> Spans:
        """Most rows need no second render: one answer, between the only generation prompt and the last end token."""
        header = self._headers.get((bool(tools), repr(arguments)))
        if not header or [turn.role for turn in turns] not in (["user", "assistant"], ["system", "user", "assistant"]):
            return []
        if not self.end_token or text.count(header) != 1:
            return []
        start = text.index(header) + len(header)
        end = text.rfind(self.end_token, start)
        return (
            [(start, end + len(self.end_token))]
            if end >= 0 and text.endswith(turns[-2].content + header, 0, start)
            else []
        )

    def _find_answers(
        self, messages: list[dict[str, Any]], text: str, tools: Tools, arguments: Mapping[str, Any]
    ) -> Spans:
        marked_messages = _with_marks(messages)
        opens, closes = _find_marks(self._apply(marked_messages, tools, arguments), text)
        spans = []
        limit = len(text)
        for index in reversed(range(len(messages))):
            if messages[index]["role"] != "assistant":
                limit = opens.get(index, limit)
                continue
            if index - 1 not in closes:
                raise BadRow("the chat template leaves out the turn before an answer")
            anchor = closes[index - 1]
            header = self._header(marked_messages[:index], tools, arguments)
            shared = os.path.commonprefix([header, text[anchor : anchor + len(header)]])
            # The generation prompt may go on with `<think>` where this answer happens to start with `<table>`.
            start = anchor + len(shared if shared == header else _UNFINISHED_TAG.sub("", shared))
            end = text.rfind(self.end_token, start, limit) if self.end_token else -1
            if end >= 0:
                end += len(self.end_token)
            else:  # Some templates end a tool call with another token, or have no end token.
                so_far = self._apply(messages[: index + 1], tools, arguments).rstrip()
                end = min(limit, len(so_far)) if text.startswith(so_far) else start
            if end <= start:
                raise BadRow("an answer cannot be found in what the chat template renders")
            spans.append((start, end))
            limit = start
        return spans[::-1]

    def _header(self, before: list[dict[str, Any]], tools: Tools, arguments: Mapping[str, Any]) -> str:
        """What the template puts between the last turn's text and the answer that it asks for."""
        # It is the same after every user turn, bar trailing white space; after a tool reply it may hold an id.
        usual = before[-1]["role"] == "user" and not before[-1]["content"][-1].isspace()
        key = (bool(tools), repr(arguments))
        if usual and key in self._headers:
            return self._headers[key]
        text = self._apply(before, tools, arguments, generation_prompt=True)
        header = text.rpartition(f"{_CLOSE}{len(before) - 1};")[2]
        if usual and len(self._headers) < 64:
            self._headers[key] = header
        return header

    def _apply(
        self,
        messages: list[dict[str, Any]],
        tools: Tools,
        arguments: Mapping[str, Any],
        generation_prompt: bool = False,
    ) -> str:
        if not self._tokenizer.chat_template:
            raise ConfigError(
                "The model has no chat template, and these rows are conversations. Pass --use_chat_template false to "
                "join prompt and answer as plain text, or put a chat_template.jinja in the model's folder."
            )
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=_with_fixed_date(self._tokenizer.get_chat_template(tools=tools or None)),
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **{**self._arguments, **arguments},
            )
        except Exception as error:  # A template is a program: it raises whatever its expressions raise.
            raise BadRow("the chat template refuses the row", str(error)[:200]) from None

    def _probe(self, turns: Sequence[Turn], tools: Tools) -> str:
        try:
            return self._apply([turn.as_message() for turn in turns], tools, {})
        except BadRow:
            return ""

    @cached_property
    def end_token(self) -> str:
        """The first special token that the template writes after an answer, if any."""
        after = self._probe([Turn("user", "question"), Turn("assistant", _CLOSE)], []).rpartition(_CLOSE)[2]
        found = [token for token in self._tokenizer.get_added_vocab() if token.strip() and token in after]
        return min(found, key=lambda token: (after.index(token), -len(token)), default="")

    @cached_property
    def _tool_support(self) -> dict[str, bool]:
        """Which parts of tool use the template shows, found by rendering a sample."""
        parameters = {"type": "object", "properties": {}, "required": []}
        tools = [{"type": "function", "function": {"name": "ListedTool", "description": "d", "parameters": parameters}}]
        turns = [
            Turn("user", "question"),
            Turn("assistant", "", (ToolCall("CalledTool", {"key": "value"}),)),
            Turn("tool", "ToolReply"),
            Turn("assistant", "answer"),
        ]
        without_ids = self._probe(turns, tools)
        text = without_ids or self._probe(with_call_ids(turns), tools)
        return {
            "list": "ListedTool" in text,
            "calls": "CalledTool" in text,
            "replies": "ToolReply" in text,
            "needs_ids": bool(text) and not without_ids,
            "system": "SystemText" in self._probe([Turn("system", "SystemText"), turns[0], turns[-1]], []),
        }

    def _fit_tools(self, turns: Sequence[Turn], tools: Tools) -> tuple[Sequence[Turn], Tools]:
        if not tools and not any(turn.calls or turn.role == "tool" for turn in turns):
            return turns, tools
        support = self._tool_support
        if support["needs_ids"]:
            turns = with_call_ids(turns)
        written = tools_as_text(
            turns,
            [] if support["list"] else tools,
            calls=not support["calls"],
            replies=not support["replies"],
            system=support["system"],
        )
        return written, tools if support["list"] else []


def render_plain(turns: Sequence[Turn], tools: Tools, eos_token: str) -> Rendered:
    """No template: the turns are joined, and each answer ends with the end-of-text token."""
    text, spans = "", []
    for turn in tools_as_text(turns, tools, calls=True, replies=True, system=True):
        start = len(text)
        text += turn.content + ("\n\n" if turn.role == "system" else "")
        if turn.role == "assistant":
            text += "" if text.endswith(eos_token) else eos_token
            spans.append((start, len(text)))
    return Rendered(text, spans)


@lru_cache(maxsize=8)
def _with_fixed_date(template: str) -> str:
    return _DATE_CALL.sub(lambda call: repr(_TODAY.strftime(call[2])), template)


def _with_marks(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    marked = []
    for index, message in enumerate(messages):
        content = message["content"]
        # Marks go inside the white space, which a template may trim.
        first, last = len(content) - len(content.lstrip()), len(content.rstrip())
        before_answer = index + 1 < len(messages) and messages[index + 1]["role"] == "assistant"
        if before_answer:
            content = f"{content[:last]}{_CLOSE}{index};{content[last:]}"
        if index and message["role"] != "assistant" and messages[index - 1]["role"] == "assistant":
            first = min(first, last)
            content = f"{content[:first]}{_OPEN}{index};{content[first:]}"
        marked.append({**message, "content": content})
    return marked


def _find_marks(marked: str, text: str) -> tuple[dict[int, int], dict[int, int]]:
    """Where in `text` each marked turn opens and closes."""
    pieces = _MARK.split(marked)
    if "".join(pieces[::3]) != text:
        raise BadRow("the answers cannot be told from the other turns in what the chat template renders")
    found: dict[str, dict[int, int]] = {_OPEN: {}, _CLOSE: {}}
    position = 0
    for piece, kind, index in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        position += len(piece)
        found[kind][int(index)] = position
    return found[_OPEN], found[_CLOSE]
