"""Column names that datasets use, how `--columns` renames them, and which one plays each part."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from swift_megatron.data.formats.turns import BadRow

MESSAGES = ("messages", "conversations", "conversation")
SYSTEM = ("system", "system_prompt")
# A column of an earlier group wins; two different columns of one group are ambiguous.
QUERY = (("query",), ("prompt",), ("instruction", "question", "problem"), ("input",))
RESPONSE = (
    ("response",),
    ("completion",),
    ("answer", "output", "target", "targets", "answer_key", "answers", "solution"),
    ("text", "content"),
)
REJECTED = ("rejected", "rejected_response", "rejected_messages")
IMAGES, REJECTED_IMAGES = ("images", "image"), "rejected_images"
KNOWN = frozenset(
    (*MESSAGES, *SYSTEM, *sum(QUERY, ()), *sum(RESPONSE, ()), *REJECTED)
    + ("chosen", "history", "label", "margin", "tools", "chat_template_kwargs")
)


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`" Rejected Response"` and `"rejected_response"` are one column."""
    return "_".join(name.casefold().replace("-", " ").split())


def plain_renames(columns: Mapping[str, str] | None) -> dict[str, str]:
    return {plain_name(source): target for source, target in (columns or {}).items()}


def rename(row: Mapping[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    """Apply `--columns`. A renamed column replaces one that already has the target's name."""
    moved = {renames[plain_name(name)]: value for name, value in row.items() if plain_name(name) in renames}
    gone = {plain_name(name) for name in moved}.union(renames)
    return {name: value for name, value in row.items() if plain_name(name) not in gone} | moved


class Fields:
    """A row's columns under their plain names. Remembers which of them were read."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.names = list(row)
        self.values: dict[str, Any] = {}
        self.read: set[str] = set()
        self.notes: list[str] = []
        for name, value in row.items():
            plain = plain_name(name)
            if value is not None and self.values.setdefault(plain, value) is not value and plain in KNOWN:
                raise BadRow("two columns differ only in their spelling", plain)

    def listing(self) -> str:
        return f"columns: {str(self.names[:20])[:300]}"

    def filled(self, name: str) -> bool:
        value = self.values.get(name)
        return bool(value.strip()) if isinstance(value, str) else value is not None and value != []

    def take(self, name: str) -> Any:
        """The column's value; None if it is absent or empty."""
        self.read.add(name)
        return self.values[name] if self.filled(name) else None

    def find(self, *groups: Sequence[str], ambiguous_ok: bool = False) -> str | None:
        """The name of the one column that plays a part, preferring filled ones and earlier groups."""
        empty = None
        for group in groups:
            present = [name for name in group if name in self.values and name not in self.read]
            filled = [name for name in present if self.filled(name)]
            if not ambiguous_ok and any(self.values[name] != self.values[filled[0]] for name in filled[1:]):
                remedy = f"""choose one, as in --columns '{{"{filled[0]}": "{groups[0][0]}"}}'"""
                raise BadRow(f"`{'` and `'.join(filled)}` could each be the {groups[0][0]}; {remedy}")
            if filled:
                return filled[0]
            empty = empty or next(iter(present), None)
        return empty
