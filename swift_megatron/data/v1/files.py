"""Tables and folders, as format 1 read them."""

import ast
import csv
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift_megatron.data.formats.columns import KNOWN, plain_name
from swift_megatron.data.io.records import Rows, nests_too_deeply
from swift_megatron.data.io.sources import LocalFile, Source, resolve_source
from swift_megatron.data.io.tables import read_cells
from swift_megatron.errors import DataError

_TURNS_IN_A_CELL = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")


class _File(LocalFile):
    def rows(self, renames: Mapping[str, str]) -> Rows:
        path = Path(self.name)
        if path.suffix.lower() not in (".csv", ".tsv"):
            yield from super().rows(renames)
            return
        with path.open(encoding="utf-8-sig") as file:
            for line, row in read_cells(path, file, lambda head: _find_header(path, head, renames)):
                if isinstance(row, dict):
                    yield line, {name: _cell(text) for name, text in row.items()}
                elif row.bad:  # A repeated header did not count as a row.
                    yield line, row


def source_v1(spec: str, *, streaming: bool) -> Source:
    source = resolve_source(spec, streaming=streaming)
    if not all(isinstance(part, LocalFile) for part in source.parts):
        return source
    names = sorted([*(part.name for part in source.parts), *source.caches], key=Path)
    return replace(source, parts=tuple(map(_File, names)))


def _find_header(path: Path, head: list[str], renames: Mapping[str, str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known column names; titles above that line are skipped."""
    splits = {
        (number, delimiter): next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        for number, line in enumerate(head)
        for delimiter in ("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|")
    }
    known = {key: len({plain_name(cell) for cell in cells} & KNOWN.union(renames)) for key, cells in splits.items()}
    if not any(known.values()):
        raise DataError(f"{path}: no header with a known column.")
    return max(known, key=known.__getitem__)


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
