"""Chat turns, as format 1 parsed them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from swift_megatron.data.formats.turns import BadRow, ToolCall, Turn, parse_boolean, parse_number, parse_text, shown
from swift_megatron.data.io.records import MAX_NESTING, nests_too_deeply

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), "tool_call"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function_response", "function"), "tool"),
}


def parse_nested(value: Any, name: str) -> Any:
    """A list or an object, which files often hold as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        raise BadRow(f"`{name}` is not valid JSON", shown(value)) from None
    if nests_too_deeply(parsed):
        raise BadRow(f"`{name}` nests deeper than the limit of {MAX_NESTING} levels")
    return parsed


def parse_turns(value: Any, name: str) -> list[Turn]:
    messages = [value] if isinstance(value, dict) else value
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRow(f"`{name}` is not a list of turns with `role` and `content`", shown(value))
    turns: list[Turn] = []
    for message in messages:
        fields = {str(key).strip().lower(): item for key, item in message.items() if item is not None}
        for turn in _parse_message(fields):
            # ms-swift and ShareGPT list each call as a turn; templates want them inside the assistant's turn.
            if turn.role == "tool_call" and turns and turns[-1].role == "assistant":
                last = turns[-1]
                loss = last.loss if turn.loss is None else turn.loss
                weight = last.weight if turn.weight == 1.0 else turn.weight
                turns[-1] = replace(last, calls=last.calls + turn.calls, loss=loss, weight=weight)
            else:
                turns.append(replace(turn, role="assistant") if turn.role == "tool_call" else turn)
    return turns


def _parse_message(fields: Mapping[str, Any]) -> list[Turn]:
    speaker = fields.get("role", fields.get("from"))
    if speaker is None:
        paired = [Turn(role, parse_text(fields[key], key)) for key, role in _ROLES.items() if key in fields]
        if not paired or any(turn.role == "tool_call" for turn in paired):
            raise BadRow("a turn has no `role`", shown(list(fields)))
        return paired
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow("a turn has an unknown role; use system, user, assistant, tool_call or tool", shown(speaker))
    content = fields.get("content", fields.get("value"))
    calls = _parse_calls(fields.get("tool_calls") or fields.get("function_call") or [])
    if content is None and not calls:
        raise BadRow("a turn has no content", f"role {speaker}")
    extras = {key: parse_text(fields[key], key) for key in ("name", "tool_call_id") if key in fields}
    reasoning = fields.get("reasoning_content") or fields.get("thinking") or fields.get("reasoning")
    results: list[Turn] = []
    if role == "tool_call":
        content, calls = "", _parse_calls(content) if content is not None else calls
    elif role == "tool" and isinstance(content, dict | list) and not _is_text_blocks(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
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
            raise BadRow("only an assistant turn can call tools", f"role {speaker}")
        return [*results, turn]
    if "loss" in fields:
        turn = replace(turn, loss=parse_boolean(fields["loss"], "loss"))
    if (weight := fields.get("loss_scale", fields.get("weight"))) is not None:
        turn = replace(turn, weight=parse_number(weight, "loss_scale"))
        if turn.weight < 0:
            raise BadRow("`loss_scale` is negative", shown(weight))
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
            raise BadRow("a turn holds something other than text, thinking or tool use", shown(kind or block))
    return text, thought, tuple(calls), results


def _parse_calls(value: Any) -> tuple[ToolCall, ...]:
    parsed = parse_nested(value, "tool_call")
    calls = []
    for entry in parsed if isinstance(parsed, list) else [parsed]:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool call has no `name`", shown(entry))
        arguments = parse_nested(function.get("arguments") or function.get("parameters") or {}, "arguments")
        calls.append(ToolCall(function["name"], arguments, str(entry["id"]) if entry.get("id") else None))
    return tuple(calls)
