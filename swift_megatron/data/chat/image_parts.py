"""Gives a template the images of a chat as content parts, and puts their marks where it writes them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from swift_megatron.data.formats.media import MARKS, as_parts
from swift_megatron.data.formats.turns import BadRow

Messages = Sequence[dict[str, Any]]
# What a template writes for an image is one token or several.
TOKENS = re.compile(r"(<[^<>\s]+>)+")
# Stands for those tokens where a user typed them.
_TYPED = "zq7f3a9c1tx"


def has_marks(message: dict[str, Any]) -> bool:
    return isinstance(content := message.get("content"), str) and MARKS.search(content) is not None


def render_with_marks(messages: Messages, written: str, render: Callable[[Messages, Callable[[Any], Any]], str]) -> str:
    """`render` applies its second argument to all else that the template reads.

    Many templates take image parts only from a user, and some from nobody. The other marks stay in their turn's text.
    """

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {hidden(key): hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [hidden(item) for item in value]
        return value.replace(written, _TYPED) if isinstance(value, str) else value

    for roles in (("system", "user", "tool"), ("user",)) if written else ():
        shown, marks = [], []
        for message in hidden(messages):
            if message["role"] in roles and has_marks(message):
                marks += MARKS.findall(message["content"])
                message["content"] = as_parts(message["content"])
            shown.append(message)
        try:
            first, *pieces = render(shown, hidden).split(written)
        except BadRow:
            continue
        if len(pieces) == len(marks):
            text = first + "".join(mark + piece for mark, piece in zip(marks, pieces, strict=True))
            return text.replace(_TYPED, written)
    return render(messages, lambda value: value)
