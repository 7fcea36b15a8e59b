"""Reads a file one row at a time, with the row's line number and no guessing of types."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from swift_megatron.data.io.records import MAX_NESTING, MAX_ROW_CHARACTERS, NotedRow, Rows, nests_too_deeply
from swift_megatron.data.io.tables import read_table
from swift_megatron.errors import DataError

_BLOCK = 1 << 18
_SPACE = re.compile(r"[\s\ufeff]*")


def read_rows(path: Path, renames: Mapping[str, str]) -> Rows:
    """Yield (line, row); for Parquet and Arrow the number counts rows. `renames` helps to find a table's header."""
    suffix = path.suffix.lower()
    try:
        if suffix in _BINARY_READERS:
            yield from _read_arrow(path, _BINARY_READERS[suffix])
            return
        # Undecodable bytes pass through as surrogates, so that the error can name their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            if suffix in (".csv", ".tsv"):
                yield from read_table(path, _lines(path, file), renames)
            elif suffix == ".txt":
                lines = enumerate(_lines(path, file), 1)
                yield from ((number, {"text": line.rstrip()}) for number, line in lines if line.strip())
            else:
                yield from _JsonScanner(path, file).rows()
    except OSError as error:
        raise DataError(f"{path}: cannot be read: {error.strerror or error}.") from error


def place(name: str, number: int) -> str:
    """A row's address, as messages show it."""
    has_lines = Path(name).suffix.lower() in _TEXT_SUFFIXES
    return f"{name}, {'line' if has_lines else 'row'} {number}"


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


class _JsonScanner:
    """Reads an array of rows, or rows one after another, holding about one block of the file in memory."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._position, self._line = "", 0, 1
        self._decode = json.JSONDecoder(object_pairs_hook=self._object).raw_decode
        self._repeated: list[str] = []

    def rows(self) -> Rows:
        while start := self._peek():
            if start == "[":
                yield from self._array()
            else:
                yield self._value()

    def _array(self) -> Rows:
        self._position += 1
        while self._peek() != "]":
            yield self._value()
            separator = self._peek()
            if separator == ",":
                self._position += 1
            elif separator != "]":
                raise self._broken(self._line, "expecting ',' or ']' after a row")
        self._position += 1

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space is not None
            self._advance(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _value(self) -> tuple[int, Any]:
        line = self._line
        too_deep = f"the row nests deeper than the limit of {MAX_NESTING} levels. Flatten it."
        while True:
            self._repeated.clear()
            try:
                value, end = self._decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                cut_by_block = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_by_block and len(self._text) - self._position > MAX_ROW_CHARACTERS:
                    raise _too_large(self._path, line) from None
                if not (cut_by_block and self._read_more()):
                    found = line + self._text.count("\n", self._position, error.pos)
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self._broken(line, cause if found == line else f"{cause} on line {found}") from None
            except ValueError:
                raise self._broken(line, "a number has too many digits") from None
            except RecursionError:
                raise DataError(f"{self._path}, line {line}: {too_deep}") from None
        if end - self._position > MAX_ROW_CHARACTERS:
            raise _too_large(self._path, line)
        if end - self._position > 2 * MAX_NESTING and nests_too_deeply(value):
            raise DataError(f"{self._path}, line {line}: {too_deep}")
        self._advance(end)
        if self._repeated and isinstance(value, dict):
            value = NotedRow(value)
            value.notes = tuple(f"Repeated keys, of which only the last is read: {key[:60]}" for key in self._repeated)
        return line, value

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        if len(value) < len(pairs):
            self._repeated += [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
        return value

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        block = self._file.read(max(_BLOCK, len(rest)))
        if block:
            self._text, self._position = _require_utf8(self._path, rest + block, self._line), 0
        return bool(block)

    def _broken(self, line: int, cause: str) -> DataError:
        return DataError(f"{self._path}, line {line}: broken JSON ({cause}). Repair or remove this row.")


def _parquet_batches(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(path, buffer_size=_BLOCK).iter_batches(batch_size=1024)


def _arrow_batches(path: Path) -> Iterator[Any]:
    import pyarrow.ipc

    return pyarrow.ipc.open_stream(path)


def _read_arrow(path: Path, batches: Callable[[Path], Iterator[Any]]) -> Rows:
    import pyarrow

    try:
        yield from enumerate((without_added_nulls(row) for batch in batches(path) for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"{path}: not a readable {path.suffix[1:]} file ({error}). Write it again.") from None


_BINARY_READERS = {".parquet": _parquet_batches, ".arrow": _arrow_batches}
_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
SUFFIXES = (*_TEXT_SUFFIXES, *_BINARY_READERS)
