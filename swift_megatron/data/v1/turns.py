"""Chat turns, as format 1 parsed them."""

from dataclasses import replace
from typing import Any

from swift_megatron.data.formats import turns
from swift_megatron.data.formats.turns import BadRow, ToolCall, Turn, parse_boolean, parse_number, parse_text

_ROLES = {name: role for name, role in turns.ROLES.items() if name != "ipython"}


def parse_nested(value: Any, name: str) -> Any:
    return turns.parse_json(value, name) if isinstance(value, str) else value


def parse_turns(value: Any, name: str) -> list[Turn]:
    parsed = (turn for fields in turns.list_messages(value, name) for turn in _parse_message(fields))
    return turns.with_calls_joined(parsed, _join)


def _join(first: Turn, call: Turn) -> Turn:
    return replace(turns.join_turns(first, call), extras=first.extras)


def _parse_message(fields: dict[str, Any]) -> list[Turn]:
    speaker = fields.get("role", fields.get("from"))
    if speaker is None:
        return turns.parse_exchange(fields, _ROLES)
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow("a turn has an unknown role; use system, user, assistant, tool_call or tool")
    content = fields.get("content", fields.get("value"))
    calls = _parse_calls(fields.get("tool_calls") or fields.get("function_call") or [])
    if content is None and not calls:
        raise BadRow("a turn has no content")
    extras: dict[str, str] = {key: parse_text(fields[key], key) for key in ("name", "tool_call_id") if key in fields}
    reasoning = fields.get("reasoning_content") or fields.get("thinking") or fields.get("reasoning")
    results: list[Turn] = []
    if role == "tool_call":
        content, calls = "", _parse_calls(content) if content is not None else calls
    elif role == "tool" and isinstance(content, dict | list) and not _is_text_blocks(content):
        content = turns.as_json(content)
    elif isinstance(content, list):
        content, thought, block_calls, results = _parse_blocks(content)
        calls, reasoning = calls + block_calls, reasoning or thought
        if results and not content:
            return results
    if reasoning:
        extras["reasoning_content"] = parse_text(reasoning, "reasoning_content")
    turn = Turn(role, "" if content is None else parse_text(content, "content"), calls, extras=tuple(extras.items()))
    if role not in ("assistant", "tool_call"):
        if calls:
            raise BadRow("only an assistant turn can call tools")
        return [*results, turn]
    if "loss" in fields:
        turn = replace(turn, loss=parse_boolean(fields["loss"], "loss"))
    if (weight := fields.get("loss_scale", fields.get("weight"))) is not None:
        turn = replace(turn, weight=parse_number(weight, "loss_scale"))
        if turn.weight < 0:
            raise BadRow("`loss_scale` is negative")
    return [*results, turn]


def _is_text_blocks(content: Any) -> bool:
    return bool(content) and all(isinstance(block, dict) and block.get("type") == "text" for block in content)


def _parse_blocks(blocks: list[Any]) -> tuple[str, str, tuple[ToolCall, ...], list[Turn]]:
    """Text, reasoning, tool calls and tool results of a list of content blocks."""
    text, thought = "", ""
    calls: list[ToolCall] = []
    results: list[Turn] = []
    for block in blocks:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind in ("text", "input_text", "output_text"):
            text += parse_text(block.get("text"), "text")
        elif kind == "thinking":
            thought += parse_text(block.get("thinking"), "thinking")
        elif kind == "tool_use":
            calls += _parse_calls({**block, "arguments": block.get("input")})
        elif kind == "tool_result":
            reply = {"role": "tool", "content": block.get("content") or "", "tool_call_id": block.get("tool_use_id")}
            results += parse_turns(reply, "tool_result")
        else:
            raise BadRow("a turn holds something other than text, thinking or tool use")
    return text, thought, tuple(calls), results


def _parse_calls(value: Any) -> tuple[ToolCall, ...]:
    parsed = parse_nested(value, "tool_call")
    calls = []
    for entry in parsed if isinstance(parsed, list) else [parsed]:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool call has no `name`")
        arguments = parse_nested(function.get("arguments") or function.get("parameters") or {}, "arguments")
        calls.append(ToolCall(function["name"], arguments, str(entry["id"]) if entry.get("id") else None))
    return tuple(calls)
