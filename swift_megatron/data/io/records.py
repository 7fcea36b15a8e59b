"""What a reader yields for each row of a file, and the limits on a row."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64

Rows = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class Unreadable:
    """Stands for a row that gives no data, in a file that is otherwise sound. `bad` says that the row is faulty."""

    reason: str
    bad: bool = True


class NotedRow(dict[str, Any]):
    """A row with lines for the summary about what its reader skipped or interpreted."""

    notes: tuple[str, ...] = ()


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
