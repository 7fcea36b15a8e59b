"""Column names that datasets use, and how `--columns` renames them."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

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
