"""Reads a sampled turn's reasoning, content and tool calls out of its text."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

from swift_megatron.data.chat.reasoning import CLOSE, OPEN, shared_header
from swift_megatron.data.chat.template import Message, Template, Tools
from swift_megatron.data.chat.tool_forms import SAMPLE_CALL, SAMPLE_TOOLS, ToolForms
from swift_megatron.data.formats.turns import REASONING_KEYS, Turn
from swift_megatron.data.io.records import MAX_NESTING, nests_too_deeply

_CALL_OPENS, _CALL_CLOSES = "<tool_call>", re.compile(r"\s*(?:</tool_call>|\Z)")


class ReplyParser(Protocol):
    def parse(self, prompt: str, opening: str, text: str, end: str, tools: Tools) -> Message:
        """`text` lies between the prompt, which ends in `opening`, and the `end` token. It may raise anything."""


class SchemaParser:
    """By one of transformers' response templates."""

    def __init__(self, schema: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._schema = load_response_template(schema)

    def parse(self, prompt: str, opening: str, text: str, end: str, tools: Tools) -> Message:
        from transformers.utils.chat_parsing.response_parser import parse_response

        parsed = parse_response(text + end, self._schema, prefix=prompt, tools=list(tools))
        return {key: value.removesuffix(end) if isinstance(value, str) else value for key, value in parsed.items()}


@dataclass(frozen=True)
class FallbackParser:
    """JSON between `<tool_call>` tags.

    Attributes:
        reasoning: Whether a leading think block is set apart from the content and its calls.
        closing: What the template writes between a turn's content and its end token.
    """

    reasoning: bool = False
    closing: str = ""

    def parse(self, prompt: str, opening: str, text: str, end: str, tools: Tools) -> Message:
        parsed: Message = {}
        text = opening + text.removesuffix(self.closing)
        if self.reasoning and text.lstrip().startswith(OPEN):
            thought, _, text = text.lstrip().removeprefix(OPEN).partition(CLOSE)
            parsed["reasoning_content"], text = thought.strip(), text.lstrip()
        content, calls = "", []
        while _CALL_OPENS in text:
            said, _, text = text.partition(_CALL_OPENS)
            # The JSON decides where it ends, since an argument may hold the closing tag.
            call, length = json.JSONDecoder().raw_decode(text := text.lstrip())
            if not (closing := _CALL_CLOSES.match(text, length)):
                raise ValueError("text follows the JSON of a call")
            content, text = content + said, text[closing.end() :]
            calls.append({"function": call})
        return parsed | {"content": (content + text).strip() if calls else text, "tool_calls": calls}


def read_message(parser: ReplyParser, prompt: str, opening: str, text: str, end: str, tools: Tools) -> Message:
    """An assistant message whose calls each have a name and an object of arguments.

    Raises:
        ValueError: The text is not one.
    """
    try:
        parsed = parser.parse(prompt, opening, text, end, tools)
    except Exception as error:  # A response template is a program, and the text is anything at all.
        raise ValueError(str(error).partition("\n")[0][:200] or type(error).__name__) from None
    texts = {key: parsed[key] for key in ("content", *REASONING_KEYS) if parsed.get(key)}
    calls = parsed.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(each, str) for each in texts.values()):
        raise ValueError("the response template gave no assistant message")
    return {"role": "assistant", "content": ""} | texts | ({"tool_calls": list(map(_call, calls))} if calls else {})


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a call has no name")
    arguments = {} if function.get("arguments") is None else function["arguments"]
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are not an object")
    if nests_too_deeply(arguments):
        raise ValueError(f"a call's arguments nest deeper than {MAX_NESTING} levels")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def find_parser(template: Template, source: str, forms: ToolForms) -> ReplyParser | None:
    """The first parser that reads back a call as the template writes it. TRL knows a template by its `source`."""
    question, calling = forms.messages([Turn("user", "question"), Turn("assistant", "", (SAMPLE_CALL,))])
    whole = template.probe([question, calling], SAMPLE_TOOLS)
    start = shared_header(template.probe([question], SAMPLE_TOOLS, generation_prompt=True), whole)
    expected = [_call({"name": SAMPLE_CALL.name, "arguments": SAMPLE_CALL.arguments})]
    for parser in _parsers(template.tokenizer, source):
        with suppress(ValueError):
            if read_message(parser, whole[:start], "", whole[start:], "", SAMPLE_TOOLS).get("tool_calls") == expected:
                return parser
    return None


def _parsers(tokenizer: Any, source: str) -> Iterator[ReplyParser]:
    if schema := getattr(tokenizer, "response_template", None):
        yield SchemaParser(schema)
    # This imports torch.
    from trl.chat_template_utils import add_response_schema

    with suppress(ValueError):
        yield SchemaParser(add_response_schema(SimpleNamespace(chat_template=source)).response_template)
    yield FallbackParser(reasoning=OPEN in source or CLOSE in source)
