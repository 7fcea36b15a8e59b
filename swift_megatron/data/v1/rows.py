"""Rows, as format 1 divided them into a prompt and answers."""

import os
from collections.abc import Mapping
from typing import Any

from swift_megatron.data.formats import columns
from swift_megatron.data.formats.rows import Fields, Row, check_answers, parse_label, reward_columns
from swift_megatron.data.formats.turns import (
    BadRow,
    Turn,
    Turns,
    parse_number,
    parse_text,
    shown,
)
from swift_megatron.data.io.records import Unreadable
from swift_megatron.data.v1.turns import parse_nested, parse_turns
from swift_megatron.types import SampleKind

_NAME_THE_COLUMNS = """name them, as in --columns '{"q": "query", "a": "response"}'"""
_MEDIA = ("images", "image", "videos", "audios")


def normalise_row(raw: Any, kind: SampleKind, renames: Mapping[str, str]) -> Row:
    """Raises BadRow with the cause if the row does not give what `kind` needs."""
    if isinstance(raw, Unreadable):
        raise BadRow(raw.reason)
    if not isinstance(raw, dict):
        raise BadRow("the row is not an object with named columns", shown(raw))
    original, raw = raw, columns.rename(raw, renames) if renames else raw
    fields = Fields(raw)
    if media := next((name for name in _MEDIA if name in fields.values and fields.filled(name)), None):
        raise BadRow("the row has images, video or audio, and only text is supported", f"column {media}")

    shape, turns, given_prompt = _context(fields)
    solution: Any = None
    answers: tuple[Turns, ...]
    if (rejected := fields.find(columns.REJECTED)) and (fields.filled(rejected) or "chosen" in fields.values):
        shape = f"{shape} with a rejected answer" if turns else "chosen/rejected with an implicit prompt"
        prompt, answers = _pair(fields, turns, rejected)
    elif kind == "prompt":
        answered = bool(turns) and turns[-1].role == "assistant"
        prompt, answers = (turns[:-1], (turns[-1:],)) if answered else (turns, ())
        if not answered and (name := fields.find(("chosen",), *columns.RESPONSE, ambiguous_ok=True)):
            solution = fields.take(name)
    else:
        prompt, answers = _single(fields, turns, kind)
    if prompt and not any(turn.content.strip() for turn in prompt):
        raise BadRow("the prompt is empty")
    if not prompt and not answers:
        raise BadRow(f"no column holds a prompt or a text; {_NAME_THE_COLUMNS}", fields.listing())
    if not prompt and kind in ("pair", "labelled", "prompt"):
        raise BadRow(f"the row has no prompt; if columns hold one, {_NAME_THE_COLUMNS}", fields.listing())
    if kind != "prompt":
        check_answers(answers, kind, fields)

    label = parse_label(fields, kind) if len(answers) == 1 else None
    margin = fields.take("margin") if kind == "pair" else None
    if prompt and prompt[0].role != "system" and (system := fields.take(fields.find(columns.SYSTEM) or "system")):
        prompt = (Turn("system", parse_text(system, "system")), *prompt)
    tools, template_arguments = _tools(fields), _template_arguments(fields)
    passed = reward_columns(original | raw, fields, answers, solution, given_prompt) if kind == "prompt" else {}
    return Row(
        shape=(shape if prompt else "plain text") + (" with a label" if label is not None else ""),
        prompt=prompt,
        answers=answers,
        train_history=not shape.startswith("prompt"),
        label=label,
        margin=0.0 if margin is None else parse_number(margin, "margin"),
        tools=tools,
        template_arguments=template_arguments,
        columns=passed,
        unused=(),
    )


def _context(fields: Fields) -> tuple[str, Turns, str | None]:
    """The row's format, its turns apart from any answer columns, and its prompt if that is a string."""
    if (name := fields.find(columns.MESSAGES)) and fields.filled(name):
        turns = parse_turns(parse_nested(fields.take(name), name), name)
        return "messages" if name == "messages" else "ShareGPT", tuple(turns), None
    if "instruction" in fields.values and "input" in fields.values and not fields.filled("query"):
        parts = [
            parse_text(value, name) for name in ("instruction", "input") if (value := fields.take(name)) is not None
        ]
        shape, query = "Alpaca", "\n".join(parts)
    elif name := fields.find(*columns.QUERY):
        shape, query = "prompt/completion" if name == "prompt" else "query/response", fields.take(name)
        if isinstance(query, list | dict):
            return "prompt/completion turns", tuple(parse_turns(query, name)), None
        query = "" if query is None else parse_text(query, name)
    else:
        return "", (), None
    if not query:
        raise BadRow("the prompt is empty")
    history = _history(fields)
    return "query/response" if history else shape, (*history, Turn("user", query)), query


def _history(fields: Fields) -> list[Turn]:
    history = parse_nested(fields.take("history") or [], "history")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        return [
            Turn(role, parse_text(text, "history")) for pair in history for role, text in zip(roles, pair, strict=True)
        ]
    return parse_turns(history, "history")


def _answer(fields: Fields, name: str) -> Turns:
    value = fields.take(name)
    if name == "rejected_messages":
        value = parse_nested(value, name)
    if isinstance(value, list | dict):
        return tuple(parse_turns(value, name)) or (Turn("assistant", ""),)
    return (Turn("assistant", "" if value is None else parse_text(value, name)),)


def _single(fields: Fields, turns: Turns, kind: SampleKind) -> tuple[Turns, tuple[Turns, ...]]:
    answered = bool(turns) and turns[-1].role == "assistant"
    if not answered and (name := fields.find(*columns.RESPONSE, ("chosen",))):
        answer = _answer(fields, name)
        if answer[0].role == "assistant":
            if not turns and name not in ("text", "content") and kind != "text":
                raise BadRow(
                    f"`{name}` answers no prompt; if a column holds one, {_NAME_THE_COLUMNS}", fields.listing()
                )
            return turns, (answer,)
        turns = answer
    last = max((index for index, turn in enumerate(turns) if turn.role == "assistant"), default=None)
    if last is None:
        return turns, ()
    start = max((index + 1 for index in range(last) if turns[index].role in ("user", "system")), default=0)
    if start == 0 and len(turns) > 1:
        raise BadRow("the conversation has an answer before any user turn")
    return turns[:start], (turns[start:],)


def _pair(fields: Fields, turns: Turns, rejected_name: str) -> tuple[Turns, tuple[Turns, ...]]:
    rejected = _answer(fields, rejected_name)
    if "chosen" in fields.values:
        chosen = _answer(fields, "chosen")
        if not turns and all(isinstance(fields.values[name], str) for name in ("chosen", rejected_name)):
            return _split_strings(chosen[0].content, rejected[0].content)
        if turns[-len(chosen) :] == chosen:
            turns = turns[: -len(chosen)]
        prompt = turns
    else:
        prompt, answers = _single(fields, turns, "pair")
        if not answers:
            raise BadRow("the row has a rejected answer and no chosen one")
        chosen = answers[0]
    if chosen[0].role == "assistant" and rejected[0].role == "assistant" and prompt:
        return prompt, (chosen, rejected)

    # One side or both spell out the whole dialogue: the prompt is what they share.
    first, second = (side if side[0].role in ("system", "user") else prompt + side for side in (chosen, rejected))
    if first == second:
        raise BadRow("the chosen and rejected answers are the same")
    shared = next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    if shared is None or first[shared].role != "assistant" or second[shared].role != "assistant":
        raise BadRow("the chosen and rejected dialogues do not answer the same prompt")
    return first[:shared], (first[shared:], second[shared:])


def _split_strings(chosen: str, rejected: str) -> tuple[Turns, tuple[Turns, ...]]:
    if chosen == rejected:
        raise BadRow("the chosen and rejected answers are the same")
    shared = os.path.commonprefix([chosen, rejected]).removesuffix(" ")
    answers = tuple((Turn("assistant", text[len(shared) :]),) for text in (chosen, rejected))
    return (Turn("user", shared),) if shared else (), answers


def _tools(fields: Fields) -> list[dict[str, Any]]:
    given = parse_nested(fields.take("tools") or [], "tools") or []
    tools = [parse_nested(tool, "tools") for tool in (given if isinstance(given, list) else [given])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("`tools` is not a list of tool descriptions", shown(given))
    return [tool if "function" in tool else {"type": "function", "function": _function(tool)} for tool in tools]


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}


def _template_arguments(fields: Fields) -> dict[str, Any]:
    arguments = parse_nested(fields.take("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(arguments, dict):
        raise BadRow("`chat_template_kwargs` is not an object", shown(arguments))
    return arguments
