"""Checks that a render holds all the text of a row's turns."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from swift_megatron.data.chat.reasoning import CLOSE, THINK_TAG
from swift_megatron.data.formats.media import MARKS
from swift_megatron.data.formats.turns import Turn

REASONING = "reasoning"


def missing_parts(turns: Sequence[Turn], text: str) -> list[str]:
    """The kinds of text that `text` leaves out or changes."""
    missing: list[str] = []
    cursor = 0
    for turn in turns:
        for kind, part in _parts(turn):
            if kind in missing or not (part := part.strip()):
                continue
            # Going on from the last find keeps a long conversation linear. Some templates move a part backwards.
            position = _find(part, text, cursor)
            if position < 0 and _find(part, text, 0) < 0:
                missing.append(kind)
            elif kind in ("user text", "assistant text"):
                cursor = max(cursor, position)
    return missing


def count_in_turn(token: str, turn: Turn) -> int:
    return sum(part.count(token) for _, part in _parts(turn))


def texts_of(turn: Turn) -> Iterator[str]:
    return (part for _, part in _parts(turn))


def _parts(turn: Turn) -> Iterator[tuple[str, str]]:
    yield REASONING, turn.reasoning
    if turn.role == "assistant":
        reasoning, _, visible = turn.content.rpartition(CLOSE)
        yield from ((REASONING, part) for part in THINK_TAG.split(reasoning))
        yield from (("assistant text", part) for part in THINK_TAG.split(visible))
    elif turn.is_json:
        yield from (("tool text", part) for part in _strings(json.loads(turn.content)))
    else:
        # A template may trim the text on each side of an image.
        yield from ((f"{turn.role} text", part) for part in MARKS.split(turn.content))
    for call in turn.calls:
        yield from (("tool calls", part) for part in (call.name, *_strings(call.arguments)))
    if turn.role != "tool":
        yield "`name` keys", dict(turn.extras).get("name", "")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _strings(item)


def _find(part: str, text: str, start: int) -> int:
    """A template may write a string as it is, or escaped as JSON or as Python."""
    if (position := text.find(part, start)) >= 0:
        return position
    forms = {json.dumps(part, ensure_ascii=False)[1:-1], json.dumps(part)[1:-1], repr(f"{part}'\"")[1:-4]} - {part}
    return max((text.find(form, start) for form in forms), default=-1)
