"""Tool use for chat templates that lack it, or that insist on call ids."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from swift_megatron.data.formats.turns import Turn, as_json

HOW_TO_CALL = (
    'To call a tool, answer with\n<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'
)


def tools_as_text(
    turns: Sequence[Turn], tools: Sequence[Any], *, calls: bool, replies: bool, system: bool
) -> list[Turn]:
    """Write the tool list, and on request calls and replies, into the text of ordinary turns.

    The list joins the system turn, which is added if need be; without `system` it opens the first turn instead.
    Replies that follow each other become one user turn.
    """
    written: list[Turn] = []
    for index, turn in enumerate(turns):
        if calls and turn.calls:
            blocks = [as_json({"name": call.name, "arguments": call.arguments}) for call in turn.calls]
            parts = [turn.content, *(_tagged("tool_call", block) for block in blocks)]
            turn = replace(turn, content="\n".join(filter(None, parts)), calls=())
        elif replies and turn.role == "tool":
            earlier = written.pop().content + "\n" if index and turns[index - 1].role == "tool" else ""
            turn = Turn("user", earlier + _tagged("tool_response", turn.content))
        written.append(turn)
    if tools:
        listing = "\n".join(["Available tools:", "<tools>", *map(as_json, tools), "</tools>", HOW_TO_CALL])
        if written[0].role == "system":
            written[0] = replace(written[0], content=f"{written[0].content}\n\n{listing}")
        elif system:
            written.insert(0, Turn("system", listing))
        else:
            written[0] = replace(written[0], content=f"{listing}\n\n{written[0].content}")
    return written


def with_call_ids(turns: Sequence[Turn]) -> list[Turn]:
    """Number the calls, and the replies in the same order, with the nine characters that Mistral demands."""
    numbered, waiting, count = [], [], 0
    for turn in turns:
        if turn.calls:
            waiting = [f"call{count + offset:05d}" for offset in range(len(turn.calls))]
            given = all(call.id and len(call.id) == 9 for call in turn.calls)
            count += len(waiting)
            if given:
                waiting = [str(call.id) for call in turn.calls]
            calls = tuple(replace(call, id=name) for call, name in zip(turn.calls, waiting, strict=True))
            turn = replace(turn, calls=calls)
        elif turn.role == "tool" and waiting:
            extras = dict(turn.extras)
            name = extras["tool_call_id"] if extras.get("tool_call_id") in waiting else waiting[0]
            waiting.remove(name)
            turn = replace(turn, extras=tuple((extras | {"tool_call_id": name}).items()))
        numbered.append(turn)
    return numbered


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
