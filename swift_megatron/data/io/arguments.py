"""Sorts out what `train` is given as `train_dataset` or `eval_dataset`."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from swift_megatron.data.io.in_memory import MemoryRows, expression, flag_name, is_from_datasets
from swift_megatron.errors import DataError

_KINDS = "Give a datasets.Dataset or IterableDataset, a list of dicts or a DataFrame."


def datasets_of(argument: str, given: Any) -> list[MemoryRows | str]:
    """One dataset, or a dict or a list of them. A path or a hub id stays a flag's value."""
    if isinstance(given, Mapping):
        return _named(argument, given)
    if isinstance(given, list | tuple) and given and all(map(_is_whole_dataset, given)):
        return [_one(flag_name(argument, str(index)), each) for index, each in enumerate(given)]
    return [_one(flag_name(argument), given)]


def is_stream(dataset: MemoryRows | str) -> bool:
    return isinstance(dataset, MemoryRows) and not isinstance(dataset.dataset, Sized)


def read_whole(dataset: MemoryRows) -> MemoryRows:
    """A stream may give other rows the next time, and is read more than once."""
    return MemoryRows(dataset.name, [row for _, row in dataset.rows({})]) if is_stream(dataset) else dataset


def _named(argument: str, given: Mapping[Any, Any]) -> list[MemoryRows | str]:
    if argument == "train_dataset" and is_from_datasets(given):
        split = "train" if "train" in given else next(iter(given), "train")
        raise DataError(
            f"train_dataset is a {type(given).__name__} of the splits {', '.join(map(str, given))}. "
            f"Give one of them, as in train_dataset=dataset[{str(split)!r}]."
        )
    if not given:
        raise DataError(f"{argument} is an empty dict. {_KINDS}")
    for key, each in given.items():
        if isinstance(each, str | os.PathLike):
            raise DataError(
                f"{argument}[{key!r}] is {reprlib.repr(each)}, but a dict maps names to datasets in memory. "
                "Put a single row in a list, and give files as a list of paths."
            )
        if isinstance(each, list | tuple) and each and not isinstance(each[0], Mapping):
            raise DataError(f"{argument} is a dict of columns. Give datasets.Dataset.from_dict({argument}).")
        if not (str(key).strip() and str(key).isprintable()):
            raise DataError(f"{argument} has the key {key!r}. Give each dataset a name of printable characters.")
    return [_one(flag_name(argument, str(key)), each) for key, each in given.items()]


def _is_whole_dataset(item: Any) -> bool:
    """Rather than one row. A text with spaces is a file's name only if there is such a file."""
    if isinstance(item, str):
        return len(item.split()) == 1 or os.path.exists(os.path.expanduser(item.partition("#")[0]))
    if isinstance(item, list | tuple):
        # A list of turns is a row that lacks its column's name.
        return bool(item) and isinstance(item[0], Mapping) and "role" not in item[0]
    return isinstance(item, os.PathLike) or is_from_datasets(item) or _is_frame(item)


def _one(name: str, given: Any) -> MemoryRows | str:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if _is_frame(given):
        # pandas writes a gap as NaN.
        given = given.astype(object).where(given.notna(), None).to_dict("records")
    elif isinstance(given, Iterator):
        raise DataError(
            f"{expression(name)} is a {type(given).__name__}, which can be read only once. "
            "Give list(...) of it, or datasets.IterableDataset.from_generator(its function)."
        )
    elif not isinstance(given, Iterable) and isinstance(given, Sized) and hasattr(given, "__getitem__"):
        # torch's map-style datasets need not raise IndexError at their end.
        given = [given[index] for index in range(len(given))]
    if isinstance(given, Mapping | bytes | set | frozenset) or not isinstance(given, Iterable):
        raise DataError(f"{expression(name)} is a {type(given).__name__}. {_KINDS}")
    if isinstance(given, Sized) and not len(given):
        raise DataError(f"{expression(name)} has no rows.")
    return MemoryRows(name, given)


def _is_frame(value: Any) -> bool:
    return hasattr(value, "notna") and hasattr(value, "columns")
