"""Reads CSV and TSV files: finds the header and the delimiter, and leaves text as it is."""

import ast
import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_megatron.data.formats.columns import KNOWN, MESSAGES, QUERY, REJECTED, SYSTEM, plain_name
from swift_megatron.data.io.records import MAX_ROW_CHARACTERS, NotedRow, Rows, Unreadable, nests_too_deeply
from swift_megatron.errors import DataError

_HEADER_SEARCH_LINES = 30
_FIRST_KEY = re.compile(r"""\s*+\[?\s*\{\s*["'](\w+)["']\s*:""")
_TURN_KEYS = ({"role", "content"}, {"from", "value"})
# A quoted string, or the gap that NumPy prints between two objects in place of a comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+(?=\{)""")
_ALWAYS_TURNS = {*MESSAGES, "history", "rejected_messages"}
_PROMPTS = set(itertools.chain(*QUERY))
_SIDES = {"chosen", *REJECTED}
# No row can be made of one of these alone.
_ACCESSORIES = {*SYSTEM, "history", "label", "margin", "tools"}


@dataclass(frozen=True)
class _Record:
    """A row near the top of the file. `known` counts its cells that name a column."""

    line: int
    delimiter: str
    cells: list[str]
    known: int


def read_table(path: Path, lines: Iterator[str], renames: Mapping[str, str]) -> Rows:
    for line, row in read_cells(path, lines, lambda head: _find_header(path, head, renames)):
        if isinstance(row, NotedRow) and (turns := _turn_cells(row, renames)):
            row.update(turns)
            row.notes += (f"Cells read as chat turns: {', '.join(turns)}",)
        yield line, row


def read_cells(path: Path, lines: Iterator[str], find_header: Callable[[list[str]], tuple[int, str]]) -> Rows:
    """Rows of text. `find_header` gives the header's index among the first lines, and the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not "".join(head).strip():
        return
    above, delimiter = find_header(head)
    titles = [text.strip() for text in head[:above] if text.strip(f" \n{delimiter}")]
    notes = [f"Lines above the header are skipped: {len(titles)}, from {title[:40]!r}" for title in titles[:1]]
    # A header typed as "a, b" shows that a space after the delimiter is not part of a cell.
    spaced = 0 < head[above].count(delimiter) == head[above].count(delimiter + " ")
    reader = csv.reader(itertools.chain(head[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = above + 1
    try:
        header = [name.strip() for name in next(reader)]
        names = Counter(plain_name(name) for name in header if name)
        if repeated := next((name for name, count in names.items() if count > 1), None):
            raise DataError(f"{path}, line {line}: two columns are called {repeated!r}. Rename one.")
        line = above + reader.line_num + 1
        for cells in reader:
            stripped = [cell.strip().lstrip("\ufeff") for cell in cells]
            if any(stripped[len(header) :]):
                yield line, Unreadable(f"more cells than the header has; quote text that contains {delimiter!r}")
            elif stripped == header:
                yield line, Unreadable("the row repeats the header", bad=False)
            elif any(stripped):
                yield line, _row(header, cells, notes)
                notes = []
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f'{path}, line {line}: broken table row ({error}). Put the cell in "quotes" and double the quotes in it.'
        ) from None


def _find_header(path: Path, head: list[str], renames: Mapping[str, str]) -> tuple[int, str]:
    """The line and the delimiter of the first row that names a column, unless that row is a title."""
    records = list(_records(head, "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", KNOWN.union(renames)))
    naming = [record for record in records if record.known]
    if not naming:
        first = next(record for record in records if head[record.line].strip())
        raise DataError(
            f"{path}: no header with a known column. Line {first.line + 1} has "
            f"{[cell[:40] for cell in first.cells[:20]]}. "
            """Add a header, or name the columns, as in --columns '{"q": "query", "a": "response"}'."""
        )
    header = naming[0]
    # A title such as "Answers" names a column too, but it does not fill the width of the table below it.
    for later in naming[1:]:
        fills_table = sum(map(bool, header.cells)) > 1 and len(header.cells) >= len(later.cells)
        is_accessory = not _ACCESSORIES.isdisjoint(renames.get(name, name) for name in map(plain_name, header.cells))
        if header.known == 1 and later.known > 1 and (is_accessory or not fills_table):
            header = later
    return header.line, header.delimiter


def _records(head: list[str], delimiters: str, names: frozenset[str]) -> Iterator[_Record]:
    """Each row under the delimiter that suits it best. The further lines of a quoted cell start no row."""
    line = 0
    while line < len(head):
        readings, length = [], 1
        for delimiter in delimiters:
            reader = csv.reader(head[line:], delimiter=delimiter, skipinitialspace=True)
            cells = next(reader)
            readings.append(_Record(line, delimiter, cells, len(names.intersection(map(plain_name, cells)))))
            # A first line whose quote never closes is a title, as a header must come first.
            if line or reader.line_num < len(head):
                length = max(length, reader.line_num)
        yield max(readings, key=lambda record: (record.known, len(record.cells)))
        line += length


def _row(header: list[str], cells: list[str], notes: list[str]) -> NotedRow:
    row = NotedRow((name, cell) for name, cell in zip(header, cells, strict=False) if name)
    unnamed = [str(at + 1) for at, cell in enumerate(cells[: len(header)]) if cell.strip() and not header[at]]
    row.notes = (*notes, *[f"Columns without a name are not used: {', '.join(unnamed[:12])}"] * bool(unnamed))
    return row


def _turn_cells(row: Mapping[str, str], renames: Mapping[str, str]) -> dict[str, Any]:
    """The cells into which JSON or pandas wrote chat turns. The completion of a plain-text prompt stays text."""
    parsed = {name: value for name, cell in row.items() if (value := _parse_turns(cell)) is not None}
    parts = {name: plain_name(renames.get(plain_name(name), name)) for name in parsed}
    lists = {name for name, value in parsed.items() if isinstance(value, list)}
    context = {name for name in lists if parts[name] in _PROMPTS or parts[name] in _ALWAYS_TURNS}
    sides = {name for name in parsed if parts[name] in _SIDES}
    wanted = context | (lists | sides if context else sides if len(sides & lists) > 1 else set())
    return {name: value for name, value in parsed.items() if name in wanted}


def _parse_turns(text: str) -> Any:
    if not (first_key := _FIRST_KEY.match(text)):
        return None
    for parse in (json.loads, _printed_value):
        try:
            value = parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, list | dict) and not nests_too_deeply(value):
            turn = value[0] if isinstance(value, list) else value
            is_turn = isinstance(turn, dict) and any(first_key[1] in keys or keys <= turn.keys() for keys in _TURN_KEYS)
            return value if is_turn else None
    return None


def _printed_value(text: str) -> Any:
    """A list as Python prints it, or as NumPy does, which is how `Dataset.to_csv` writes one."""
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "},", text))
