"""Turns a `--dataset` value, `[hf::]name[:subset/subset][#N]`, into the files or hub splits that it names."""

import difflib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_megatron.data.io.in_memory import MemoryRows, find_in_memory, with_image_bytes
from swift_megatron.data.io.readers import SUFFIXES, read_rows, reading, without_added_nulls
from swift_megatron.data.io.records import Rows
from swift_megatron.errors import DataError

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_MAP_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
_TRAIN = {"train", "training"}
_VALIDATION = {"validation", "valid", "val", "dev", "eval"}


@dataclass(frozen=True)
class LocalFile:
    name: str

    def rows(self, renames: Mapping[str, str]) -> Rows:
        return read_rows(Path(self.name), renames)

    def version(self, *, quick: bool) -> str:
        """Changes with the contents. A quick one reads only the size and the first MiB."""
        with reading(self.name), open(self.name, "rb") as file:
            if quick:
                return f"{Path(self.name).stat().st_size}:{hashlib.sha256(file.read(1 << 20)).hexdigest()}"
            return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class HubSplit:
    name: str
    dataset: Any

    def rows(self, renames: Mapping[str, str]) -> Rows:
        return enumerate(map(without_added_nulls, with_image_bytes(self.dataset)), 1)

    def version(self, *, quick: bool) -> str:
        return getattr(self.dataset, "_fingerprint", self.name)


@dataclass(frozen=True)
class Source:
    """One dataset. `size` is the N of `name#N`.

    Attributes:
        left_out: A folder's files of other splits.
        caches: Its files that `datasets` wrote beside a saved dataset, which repeat that dataset's rows.
        unreadable: Its files of other kinds.
        name_column: A column that is `name` in each row that has no value for it.
    """

    name: str
    parts: tuple[LocalFile | HubSplit | MemoryRows, ...]
    size: int | None = None
    left_out: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()
    unreadable: tuple[str, ...] = ()
    name_column: str | None = None

    def warnings(self) -> list[str]:
        groups = {
            "files of another split": self.left_out,
            "files that are no part of the saved dataset": self.caches,
            "files of a kind that cannot be read": self.unreadable,
        }
        return [
            f"{self.name}: {what} are left out: {', '.join(files[:5])}{', ...' if files[5:] else '.'}"
            for what, files in groups.items()
            if files
        ]

    def records(self, renames: Mapping[str, str]) -> Iterator[tuple[str, int, Any]]:
        """Yield (file, line, row)."""
        for part in self.parts:
            for line, row in part.rows(renames):
                if self.name_column and isinstance(row, dict) and row.get(self.name_column) in (None, ""):
                    row[self.name_column] = self.name
                yield part.name, line, row


def resolve_source(spec: str, *, validation: bool = False, streaming: bool = False) -> Source:
    if in_memory := find_in_memory(spec):
        return Source(spec, (in_memory,))
    name, size = spec, None
    if not _exists(spec) and (sized := re.fullmatch(r"(.+)#(\d{1,12})", spec)):
        name, size = sized[1], int(sized[2])
        if size == 0:
            raise DataError(f"{spec}: #0 takes no rows. Give a positive count, or leave it out.")
    path = Path(name).expanduser()
    if _exists(name) and path.is_dir():
        return _folder(path, size, validation)
    if _exists(name):
        if path.suffix.lower() not in SUFFIXES or not path.is_file():
            raise DataError(f"{path}: not a kind of file that can be read. Save it as one of {', '.join(SUFFIXES)}.")
        return Source(name, (LocalFile(str(path)),), size)
    if name.startswith("ms::"):
        raise DataError(f"{spec}: ModelScope is not supported. Give a Hugging Face id, or download it and give a path.")
    hub_id = _HUB_ID.fullmatch(name.removeprefix("hf::"))
    if hub_id is None or path.suffix.lower() in SUFFIXES:
        nearby = [entry.name for entry in path.parent.glob("*")] if _exists(str(path.parent)) else []
        close = difflib.get_close_matches(path.name, nearby, n=1)
        remedy = f"Did you mean {path.parent / close[0]}?" if close else "Give a path, or a hub id as owner/name."
        raise DataError(f"{name}: no such file or folder. {remedy}")
    subsets = hub_id[2].split("/") if hub_id[2] else [None]
    return Source(name, tuple(_hub_split(hub_id[1], subset, validation, streaming) for subset in subsets), size)


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _folder(folder: Path, size: int | None, validation: bool) -> Source:
    found = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file()
        and not _NOT_DATA.fullmatch(file.name)
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    words = {
        file: set(re.split(r"[^a-z]+", str(file.relative_to(folder)).lower()))
        for file in found
        if file.suffix.lower() in SUFFIXES
    }
    if not words:
        raise DataError(f"{folder}: the folder holds no data file ({', '.join(SUFFIXES)}).")
    # A folder of several splits must not leak its test rows into training, or its training rows into validation.
    files = list(words)
    if any(named & _TRAIN for named in words.values()):
        held_out = [[file for file in files if words[file] & split] for split in (_VALIDATION, {"test"})]
        rest = [file for file in files if not words[file] & (_VALIDATION | {"test"})]
        files = next(filter(None, [*held_out, files] if validation else [rest, files]))
    left_out = tuple(str(file) for file in sorted(set(words) - set(files)))
    shards = {parent: _saved_shards(parent) for parent in {file.parent for file in files}}
    caches = {file for file in files if _is_cache(file, shards[file.parent])}
    if len(caches) == len(files):
        raise DataError(f"{folder}: the folder holds only cache files of `datasets`. Save the dataset again.")
    return Source(
        str(folder),
        tuple(LocalFile(str(file)) for file in files if file not in caches),
        size,
        left_out,
        tuple(map(str, sorted(caches))),
        tuple(str(file) for file in found if file not in words),
    )


def _saved_shards(folder: Path) -> set[str] | None:
    """The files that hold the rows, if `Dataset.save_to_disk` wrote this folder."""
    try:
        shards = {entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    if missing := sorted(name for name in shards if not (folder / name).exists()):
        raise DataError(f"{folder}: state.json lists {missing[0]}, which is missing. Copy or save the dataset again.")
    return shards


def _is_cache(file: Path, shards: set[str] | None) -> bool:
    return bool(_MAP_CACHE.fullmatch(file.name)) if shards is None else file.name not in shards


def _hub_split(name: str, subset: str | None, validation: bool, streaming: bool) -> HubSplit:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset, streaming=streaming)
    except Exception as error:  # datasets raises many unrelated types for one cause: it cannot get this id.
        cause = str(error).strip().partition("\n")[0]
        raise DataError(
            f"{name}: no such file or folder, and it cannot be loaded from the Hugging Face hub ({cause}). "
            "Check the path or the id; a subset is written owner/name:subset."
        ) from error
    for wanted in ("val", "test", "train") if validation else ("train",):
        matches = [split for split in splits if split == wanted] or [split for split in splits if wanted in split]
        if len(matches) == 1 or len(splits) == 1:
            split = (matches or list(splits))[0]
            return HubSplit(f"{name}{':' + subset if subset else ''} ({split})", splits[split])
        if matches:
            break
    raise DataError(
        f"{name}: unclear which split to use, of {', '.join(splits)}. Save one to a file and give its path."
    )
