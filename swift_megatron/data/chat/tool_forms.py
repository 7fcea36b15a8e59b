"""Which parts of tool use a template shows, and in what form it wants them."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from swift_megatron.data.chat.template import MARK, Message, Template, message
from swift_megatron.data.formats.tools import with_call_ids
from swift_megatron.data.formats.turns import ToolCall, Turn, as_json

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}, "required": ["key"]}
SAMPLE_TOOLS = [{"type": "function", "function": {"name": "ListedTool", "description": "d", "parameters": _SCHEMA}}]
SAMPLE_CALL = ToolCall("CalledTool", {"key": MARK})
_QUESTION, _CALLING, _FINAL = Turn("user", "question"), Turn("assistant", "", (SAMPLE_CALL,)), Turn("assistant", "a")
_JSON_REPLIES = ({"key": "ToolReply"}, [{"key": "ToolReply"}], 73519)


@dataclass(frozen=True)
class ToolForms:
    """Attributes:
    listing, calls, replies, system: Whether the template shows the tool list, calls, replies and a system turn.
    string_arguments: It takes a call's arguments as a string of JSON, and not as an object.
    null_content: It shows calls only in a turn whose content is null.
    json_replies: The types of reply that it encodes by itself, and would encode twice if given their JSON.
    """

    listing: bool = False
    calls: bool = False
    replies: bool = False
    system: bool = False
    needs_ids: bool = False
    string_arguments: bool = False
    null_content: bool = False
    json_replies: tuple[type, ...] = ()

    @classmethod
    def of(cls, template: Template) -> "ToolForms":
        def probe(forms: ToolForms, *turns: Turn) -> str:
            return template.probe(forms.messages(turns), SAMPLE_TOOLS)

        forms = cls()
        replied = (_QUESTION, _CALLING, Turn("tool", "ToolReply"), _FINAL)
        for turns, null, string, ids in itertools.product((replied, replied[:2]), *[(False, True)] * 3):
            tried = cls(calls=True, needs_ids=ids, string_arguments=string, null_content=null)
            text = probe(tried, *turns)
            if SAMPLE_CALL.name in text and MARK in text and repr(SAMPLE_CALL.arguments) not in text:
                forms = tried
                break
        json_replies = []
        for value in _JSON_REPLIES:
            reply = Turn("tool", json.dumps(value), is_json=True)
            as_string, as_value = (
                probe(replace(forms, json_replies=types), *replied[:2], reply, _FINAL) for types in ((), (type(value),))
            )
            # Most templates would print an object as Python does, or take a list for content parts.
            own_form = isinstance(value, dict) and "ToolReply" in as_value and repr(value) not in as_value
            if as_value != as_string and (own_form or reply.content in as_value):
                json_replies.append(type(value))
        return replace(
            forms,
            listing="ListedTool" in probe(forms, _QUESTION, _FINAL),
            replies="ToolReply" in probe(forms, *replied),
            system=MARK in template.probe([message("system", MARK), message("user", "q")], generation_prompt=True),
            json_replies=tuple(json_replies),
        )

    def messages(self, turns: Sequence[Turn]) -> list[Message]:
        return [self._message(turn) for turn in (with_call_ids(turns) if self.needs_ids else turns)]

    def lacks(self, turns: Sequence[Turn], has_tools: bool) -> bool:
        """Whether this conversation uses a part that the template does not show."""
        return (has_tools and not self.listing) or any(
            (turn.calls and not self.calls) or (turn.role == "tool" and not self.replies) for turn in turns
        )

    def _message(self, turn: Turn) -> Message:
        written = turn.as_message()
        if turn.is_json and self.json_replies:
            value = json.loads(turn.content)
            if (int if isinstance(value, bool | float) else type(value)) in self.json_replies:
                written["content"] = value
        if turn.calls and self.null_content:
            written["content"] = None
        if self.string_arguments:
            for call, entry in zip(turn.calls, written.get("tool_calls", ()), strict=True):
                entry["function"]["arguments"] = call.arguments_json or as_json(call.arguments)
        return written
