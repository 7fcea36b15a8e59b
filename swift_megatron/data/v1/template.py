"""Conversations, as format 1 rendered them: once, with the completions found by marks round the other turns."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

from swift_megatron.data.chat.template import Message, Template, Tools
from swift_megatron.data.formats.rows import Row
from swift_megatron.data.formats.tools import tools_as_text, with_call_ids
from swift_megatron.data.formats.turns import BadRow, ToolCall, Turn

# Noncharacters, which Unicode reserves for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARK = re.compile(f"([{_OPEN}{_CLOSE}])(\\d+);")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*$")
# For each assistant turn in order, the characters from its start to after its end token.
Spans = list[tuple[int, int]]
Render = Callable[..., str]


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        self._compiled = cache(partial(Template, tokenizer))
        self._headers: dict[tuple[bool, str], str] = {}

    def render_prompt(self, row: Row) -> str:
        turns, tools = self._fit_tools(row.prompt, row.tools)
        render = self._renderer(tools, row.template_arguments)
        return render([turn.as_message() for turn in turns], generation_prompt=True)

    def render(self, row: Row, turns: Sequence[Turn]) -> tuple[str, Spans]:
        turns, tools = self._fit_tools(turns, row.tools)
        render, key = self._renderer(tools, row.template_arguments), (bool(tools), repr(row.template_arguments))
        text = render(messages := [turn.as_message() for turn in turns])
        return text, self._lone_span(turns, text, self._headers.get(key)) or self._spans(messages, text, render, key)

    def _lone_span(self, turns: Sequence[Turn], text: str, header: str | None) -> Spans:
        """Most rows need no second render: the completion lies between the one header and the last end token."""
        if not header or [turn.role for turn in turns] not in (["user", "assistant"], ["system", "user", "assistant"]):
            return []
        if not self.end_token or text.count(header) != 1:
            return []
        start = text.index(header) + len(header)
        end = text.rfind(self.end_token, start)
        found = end >= 0 and text.endswith(turns[-2].content + header, 0, start)
        return [(start, end + len(self.end_token))] if found else []

    def _spans(self, messages: list[Message], text: str, render: Render, key: tuple[bool, str]) -> Spans:
        marked_messages = _with_marks(messages)
        opens, closes = _find_marks(render(marked_messages), text)
        spans = []
        limit = len(text)
        for index in reversed(range(len(messages))):
            if messages[index]["role"] != "assistant":
                limit = opens.get(index, limit)
                continue
            if index - 1 not in closes:
                raise BadRow("the chat template leaves out the turn before a completion")
            anchor = closes[index - 1]
            header = self._header(marked_messages[:index], render, key)
            shared = os.path.commonprefix([header, text[anchor : anchor + len(header)]])
            # The generation prompt may go on with `<think>` where this completion happens to start with `<table>`.
            start = anchor + len(shared if shared == header else _UNFINISHED_TAG.sub("", shared))
            end = text.rfind(self.end_token, start, limit) if self.end_token else -1
            if end >= 0:
                end += len(self.end_token)
            else:  # Some templates end a tool call with another token, or have no end token.
                so_far = render(messages[: index + 1]).rstrip()
                end = min(limit, len(so_far)) if text.startswith(so_far) else start
            if end <= start:
                raise BadRow("a completion cannot be found in what the chat template renders")
            spans.append((start, end))
            limit = start
        return spans[::-1]

    def _header(self, before: list[Message], render: Render, key: tuple[bool, str]) -> str:
        """What the template puts between the last turn's text and the completion that it asks for."""
        # It is the same after every user turn, bar trailing white space; after a tool reply it may hold an id.
        usual = before[-1]["role"] == "user" and not before[-1]["content"][-1].isspace()
        if usual and key in self._headers:
            return self._headers[key]
        header = render(before, generation_prompt=True).rpartition(f"{_CLOSE}{len(before) - 1};")[2]
        if usual and len(self._headers) < 64:
            self._headers[key] = header
        return header

    def _template(self, tools: Tools) -> Template:
        try:
            return self._compiled(self._tokenizer.get_chat_template(tools=tools or None))
        except ValueError:
            return self._compiled("{{ raise_exception('The model has no template for this row.') }}")

    def _renderer(self, tools: Tools, arguments: dict[str, Any]) -> Render:
        return partial(self._template(tools).render, tools=tools, arguments=self._arguments | arguments)

    def _probe(self, turns: Sequence[Turn], tools: Tools) -> str:
        return self._template(tools).probe([turn.as_message() for turn in turns], tools, self._arguments)

    @cached_property
    def end_token(self) -> str:
        """The first special token that the template writes after a completion, if any."""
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


def render_plain(turns: Sequence[Turn], tools: Tools, eos_token: str) -> tuple[str, Spans]:
    """No template: the turns are joined, and each completion ends with the end-of-text token."""
    text, spans = "", []
    for turn in tools_as_text(turns, tools, calls=True, replies=True, system=True):
        start = len(text)
        text += turn.content + ("\n\n" if turn.role == "system" else "")
        if turn.role == "assistant":
            text += "" if text.endswith(eos_token) else eos_token
            spans.append((start, len(text)))
    return text, spans


def _with_marks(messages: list[Message]) -> list[Message]:
    marked = []
    for index, message in enumerate(messages):
        content = message["content"]
        # Marks go inside the white space, which a template may trim.
        first, last = len(content) - len(content.lstrip()), len(content.rstrip())
        before_assistant = index + 1 < len(messages) and messages[index + 1]["role"] == "assistant"
        if before_assistant:
            content = f"{content[:last]}{_CLOSE}{index};{content[last:]}"
        if index and message["role"] != "assistant" and messages[index - 1]["role"] == "assistant":
            first = min(first, last)
            content = f"{content[:first]}{_OPEN}{index};{content[first:]}"
        marked.append({**message, "content": content})
    return marked


def _find_marks(marked: str, text: str) -> tuple[dict[int, int], dict[int, int]]:
    """Where in `text` each marked turn opens and closes."""
    segments = _MARK.split(marked)
    if "".join(segments[::3]) != text:
        raise BadRow("the completions cannot be told from the other turns in what the chat template renders")
    found: dict[str, dict[int, int]] = {_OPEN: {}, _CLOSE: {}}
    position = 0
    for segment, kind, index in zip(segments[::3], segments[1::3], segments[2::3], strict=False):
        position += len(segment)
        found[kind][int(index)] = position
    return found[_OPEN], found[_CLOSE]
