"""Tables and folders, as format 1 read them."""

import ast
import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift_megatron.data.formats.columns import KNOWN, plain_name
from swift_megatron.data.io.records import MAX_ROW_CHARACTERS, Rows, Unreadable, nests_too_deeply
from swift_megatron.data.io.sources import LocalFile, Source, resolve_source
from swift_megatron.errors import DataError

_HEADER_SEARCH_LINES = 30
_TURNS_IN_A_CELL = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")


class _File(LocalFile):
    def rows(self, renames: Mapping[str, str]) -> Rows:
        path = Path(self.name)
        if path.suffix.lower() not in (".csv", ".tsv"):
            yield from super().rows(renames)
            return
        with path.open(encoding="utf-8-sig") as file:
            yield from _read_table(path, file, renames)


def source_v1(spec: str, *, streaming: bool) -> Source:
    source = resolve_source(spec, streaming=streaming)
    if not all(isinstance(part, LocalFile) for part in source.parts):
        return source
    names = sorted([*(part.name for part in source.parts), *source.caches], key=Path)
    return replace(source, parts=tuple(map(_File, names)))


def _read_table(path: Path, lines: Iterator[str], renames: Mapping[str, str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not "".join(head).strip():
        return
    above, delimiter = _find_header(path, head, renames)
    # A header typed as "a, b" shows that a space after the delimiter is not part of a cell.
    spaced = 0 < head[above].count(delimiter) == head[above].count(delimiter + " ")
    reader = csv.reader(itertools.chain(head[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = above + 1
    try:
        header = [name.strip() for name in next(reader)]
        names = [plain_name(name) for name in header if name]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise DataError(f"{path}, line {line}: two columns are called {repeated!r}. Rename one.")
        line = above + reader.line_num + 1
        for cells in reader:
            stripped = [cell.strip().lstrip("\ufeff") for cell in cells]
            if any(stripped[len(header) :]):
                yield line, Unreadable(f"more cells than the header has; quote text that contains {delimiter!r}")
            elif any(stripped) and stripped != header:
                yield line, {name: _cell(cell) for name, cell in zip(header, cells, strict=False) if name}
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f'{path}, line {line}: broken table row ({error}). Put the cell in "quotes" and double the quotes in it.'
        ) from None


def _find_header(path: Path, head: list[str], renames: Mapping[str, str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known column names; titles above that line are skipped."""
    splits = {
        (number, delimiter): next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        for number, line in enumerate(head)
        for delimiter in ("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|")
    }
    known = {key: len({plain_name(cell) for cell in cells} & KNOWN.union(renames)) for key, cells in splits.items()}
    best = max(known, key=known.__getitem__)
    if known[best]:
        return best
    first = next(number for number, line in enumerate(head) if line.strip())
    found = max((cells for (number, _), cells in splits.items() if number == first), key=len)
    raise DataError(
        f"{path}: no header with a known column. Line {first + 1} has {[cell[:40] for cell in found[:20]]}. "
        """Add a header, or name the columns, as in --columns '{"q": "query", "a": "response"}'."""
    )


def _cell(text: str) -> Any:
    """Text stays text. Only chat turns, which JSON or pandas wrote into the cell, are read back."""
    if not _TURNS_IN_A_CELL.match(text):
        return text
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if not nests_too_deeply(value):
            return value
    return text
