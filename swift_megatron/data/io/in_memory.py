"""The datasets that `train` is given as objects. While it runs, the flags call each by a name in angle brackets."""

import contextlib
import functools
import hashlib
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from swift_megatron.data.io.records import MAX_NESTING, NotedRow, Rows, Unreadable
from swift_megatron.errors import DataError

_NAME = re.compile(r"<(train_dataset|eval_dataset)(?::(.+))?>")
# Of a dataset with images, so few rows are converted at a time.
_IMAGE_ROWS = 16
_lent: dict[str, "MemoryRows"] = {}


def flag_name(argument: str, key: str | None = None) -> str:
    return f"<{argument}>" if key is None else f"<{argument}:{key}>"


def expression(name: str) -> str | None:
    """The Python that gives the dataset, if `name` is that of one in memory."""
    if not (found := _NAME.fullmatch(name)):
        return None
    argument, key = found.groups()
    return argument if key is None else f"{argument}[{key if key.isdecimal() else repr(key)}]"


@dataclass(frozen=True, eq=False)
class MemoryRows:
    """`dataset` gives the same rows each time that it is iterated. A row's number is its index, from 0."""

    name: str
    dataset: Any

    def rows(self, renames: Mapping[str, str]) -> Rows:
        index = -1
        try:
            for index, row in enumerate(_plain_rows(self.dataset)):
                yield index, row
        except Exception as error:  # The user's own transforms and generators run here.
            raise DataError(
                f"{expression(self.name)}[{index + 1}] cannot be read: {type(error).__name__}: {error}. "
                "Repair the row, or the function that makes it."
            ) from error

    def version(self, *, quick: bool) -> str:
        """A stream has no end to read to."""
        return self._digest if isinstance(self.dataset, Sized) else "stream"

    @functools.cached_property
    def _digest(self) -> str:
        # The fingerprint of `datasets` is random where a function cannot be pickled, and blind to what one reads.
        digest = hashlib.sha256()
        for _, row in self.rows({}):
            digest.update(ascii(_comparable(row)).encode())
        return digest.hexdigest()


@contextlib.contextmanager
def lending_datasets(datasets: Iterable[MemoryRows]) -> Iterator[None]:
    _lent.update({each.name: each for each in datasets})
    try:
        yield
    finally:
        _lent.clear()


def find_in_memory(name: str) -> MemoryRows | None:
    if name not in _lent and (given := expression(name)):
        raise DataError(f"{name} stands for the {given} of a run that Python started. Give it to train(), or a file.")
    return _lent.get(name)


def is_from_datasets(value: Any) -> bool:
    return _is_from("datasets", value)


def with_image_bytes(dataset: Any) -> Iterable[Any]:
    """The rows of a dataset of `datasets`, with the bytes of its image files, which it would decode."""
    features = str(getattr(dataset, "features", ""))
    # This format would leave JSON undecoded too.
    if isinstance(dataset, Sized) and "Image(" in features and "Json(" not in features:
        table: Any = dataset
        return (row for batch in table.with_format("arrow").iter(_IMAGE_ROWS) for row in batch.to_pylist())
    return dataset


def _plain_rows(dataset: Any) -> Iterator[Any]:
    """Copies of the rows, made of what JSON or Parquet would give."""
    from_arrow = is_from_datasets(dataset)
    if from_arrow and getattr(dataset, "format", {}).get("type") != "custom":
        dataset = with_image_bytes(dataset.with_format(None))
    for row in dataset:
        yield row if isinstance(row, Unreadable) else _plain_row(row, from_arrow)


def _plain_row(row: Any, from_arrow: bool) -> Any:
    if not isinstance(row, Mapping):
        return Unreadable(f"the row is a {type(row).__name__}, not a dict of columns")
    try:
        plain = NotedRow({str(name): _plain(value, MAX_NESTING, from_arrow) for name, value in row.items()})
    except RecursionError:
        return Unreadable(f"the row nests deeper than {MAX_NESTING} levels")
    kinds = ((name, kind) for name, value in plain.items() for kind in _other_kinds(value))
    plain.notes = tuple(f"Objects that a reward would get as text: {kind} in {name[:60]}" for name, kind in kinds)
    return plain


def _other_kinds(value: Any) -> set[str]:
    """The types in it that are neither JSON nor a way to give an image."""
    if isinstance(value, dict | list):
        return set().union(*map(_other_kinds, value.values() if isinstance(value, dict) else value))
    known = isinstance(value, str | int | float | None | bytes | os.PathLike) or _is_from("PIL", value)
    return set() if known else {type(value).__name__}


def _plain(value: Any, levels: int, from_arrow: bool) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if not levels:
        raise RecursionError
    if isinstance(value, Mapping):
        # Arrow gives every nested object the keys of all the others, as nulls.
        kept = ((key, item) for key, item in value.items() if item is not None or not from_arrow)
        return {str(key): _plain(item, levels - 1, from_arrow) for key, item in kept}
    if isinstance(value, list | tuple):
        return [_plain(item, levels - 1, from_arrow) for item in value]
    if isinstance(value, set | frozenset):
        # Each process has its own order for a set of strings.
        return _plain(sorted(value, key=repr), levels, from_arrow)
    if _is_from("numpy", value) or _is_from("torch", value):
        # An array of objects is what pandas makes of an Arrow list.
        return _plain(value.tolist(), levels - 1, from_arrow or getattr(value, "dtype", None) == "O")
    return value


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    if isinstance(value, bytes | bytearray | memoryview):
        return hashlib.sha256(value).digest()
    if _is_from("PIL", value):
        try:
            return value.mode, value.size, value.getpalette(), value.info, hashlib.sha256(value.tobytes()).digest()
        except (OSError, ValueError) as error:
            return reprlib.repr(error)  # The row is reported when it is tokenised.
    return value


def _is_from(package: str, value: Any) -> bool:
    """Without importing the package."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)
