"""Reads a file one row at a time, with the row's line number and no guessing of types."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TextIO

from swift_megatron.data.io.in_memory import expression
from swift_megatron.data.io.records import MAX_NESTING, MAX_ROW_CHARACTERS, NotedRow, Rows, nests_too_deeply
from swift_megatron.data.io.tables import read_table
from swift_megatron.errors import DataError
from swift_megatron.types import Sample
from swift_megatron.utils.system import os_errors_as

_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_ARROW_SUFFIXES = (".parquet", ".arrow")
SUFFIXES = _TEXT_SUFFIXES + _ARROW_SUFFIXES
# Of a file with bytes in it, so few rows are read at a time.
_IMAGE_ROWS = 16
_SPACE = re.compile(r"[\s\ufeff]+")


def read_rows(path: Path, renames: Mapping[str, str]) -> Rows:
    """Yield (line, row); for Parquet and Arrow the number counts rows. `renames` helps to find a table's header."""
    suffix = path.suffix.lower()
    with reading(path):
        if suffix in _ARROW_SUFFIXES:
            yield from _read_arrow(path)
            return
        # Undecodable bytes pass through as surrogates, so that the error can name their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            if suffix in (".csv", ".tsv"):
                yield from read_table(path, _lines(path, file), renames)
            elif suffix == ".txt":
                lines = enumerate(_lines(path, file), 1)
                yield from ((number, {"text": line.rstrip()}) for number, line in lines if line.strip())
            else:
                yield from _json_lines(path, file)


def reading(path: Path | str) -> AbstractContextManager[None]:
    return os_errors_as(DataError, f"{path}: cannot be read", "Check the file's permissions.")


def place(name: str, number: int) -> str:
    """A row's address, as messages show it."""
    if dataset := expression(name):
        return f"{dataset}[{number}]"
    has_lines = Path(name).suffix.lower() in _TEXT_SUFFIXES
    return f"{name}, {'line' if has_lines else 'row'} {number}"


def place_of(sample: Sample) -> str:
    """Where the user finds it. Its index among the prepared rows shifts with every row that is dropped."""
    return place(sample.origin.file, sample.origin.line) if sample.origin else f"dataset row {sample.row}"


def without_added_nulls(row: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every nested object the keys of all the others, as nulls."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items() if item is not None}
        return [clean(item) for item in value] if isinstance(value, list) else value

    return {name: clean(value) for name, value in row.items()}


def _require_utf8(path: Path, text: str, first_line: int) -> str:
    position = text.find("\0")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        position = error.start
    if position >= 0:
        line = first_line + text.count("\n", 0, position)
        raise DataError(f"{path}, line {line}: this is not UTF-8 text, or it holds a NUL byte. Save the file as UTF-8.")
    return text


def _too_large(path: Path, line: int) -> DataError:
    return DataError(f"{path}, line {line}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_large(path, number)
        yield _require_utf8(path, line, number)


def _json_lines(path: Path, file: TextIO) -> Rows:
    """A row to a line. From the first line that holds anything else, `_json_values` reads the rest of the file."""
    for line, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        row, end = None, 0
        if _require_utf8(path, text, line).startswith("{"):
            with suppress(DataError):
                row, end = _decode(path, text, 0, line)
        if text[end:].strip():
            yield from _json_values(path, file, text, line)
        elif end:
            yield line, row


def _json_values(path: Path, file: TextIO, text: str, line: int) -> Rows:
    """Arrays of rows, and rows in any layout, from `text` on. Enough of the file is held for the largest row."""
    at, in_array, needs_comma = 0, False, False
    while True:
        if len(text) - at <= MAX_ROW_CHARACTERS and (more := file.read(MAX_ROW_CHARACTERS + 1)):
            text, at = _require_utf8(path, text[at:] + more, line), 0
        if at == len(text) and not in_array:
            return
        mark, end = text[at : at + 1], at + 1
        if space := _SPACE.match(text, at):
            end = space.end()
        elif mark == ("]" if in_array else "["):
            in_array, needs_comma = not in_array, False
        elif not needs_comma:
            row, end = _decode(path, text, at, line)
            yield line, row
            needs_comma = in_array
        elif mark == ",":
            needs_comma = False
        else:
            raise _broken(path, line, "expecting ',' or ']' after a row")
        line, at = line + text.count("\n", at, end), end


def _decode(path: Path, text: str, start: int, line: int) -> tuple[Any, int]:
    """The row at `start`, and where it ends."""
    repeated: list[str] = []

    def noting_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(value := dict(pairs)) < len(pairs):
            repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        return value

    try:
        row, end = json.JSONDecoder(object_pairs_hook=noting_repeats).raw_decode(text, start)
        if end - start > 2 * MAX_NESTING and nests_too_deeply(row):
            raise RecursionError
    except json.JSONDecodeError as error:
        if (len(text) if error.msg.startswith("Unterminated") else error.pos) - start > MAX_ROW_CHARACTERS:
            raise _too_large(path, line) from None
        found = line + text.count("\n", start, error.pos)
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise _broken(path, line, cause if found == line else f"{cause} on line {found}") from None
    except ValueError:
        raise _broken(path, line, "a number has too many digits") from None
    except RecursionError:
        raise DataError(f"{path}, line {line}: the row nests deeper than {MAX_NESTING} levels. Flatten it.") from None
    if end - start > MAX_ROW_CHARACTERS:
        raise _too_large(path, line)
    if repeated and isinstance(row, dict):
        row = NotedRow(row)
        row.notes = tuple(f"Repeated keys, of which only the last is read: {key[:60]}" for key in repeated)
    return row, end


def _broken(path: Path, line: int, cause: str) -> DataError:
    return DataError(f"{path}, line {line}: broken JSON ({cause}). Repair or remove this row.")


def _read_arrow(path: Path) -> Rows:
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        if path.suffix.lower() == ".parquet":
            file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 18)
            batches = file.iter_batches(batch_size=_IMAGE_ROWS if "binary" in str(file.schema_arrow) else 1024)
        else:
            whole = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))
            size = _IMAGE_ROWS if "binary" in str(whole.schema) else 1024
            batches = (batch.slice(start, size) for batch in whole for start in range(0, len(batch), size))
        yield from enumerate((without_added_nulls(row) for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"{path}: not a readable {path.suffix[1:]} file ({error}). Write it again.") from None
