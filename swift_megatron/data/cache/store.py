"""Samples on disk: records one after another in one file, an index in another, both memory-mapped."""

import fcntl
import hashlib
import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_megatron.types import Completion, Fork, Image, Origin, Sample

SAMPLES_FILE = "samples.bin"
_INDEX_FILE = "index.bin"
# Margin, label (-1 for none), bytes of columns, then the tokens of the prompt and of two completions.
_HEADER = struct.Struct("<d5i")
_ENTRY = struct.Struct("<qqiib8s")
_INDEX = np.dtype(
    [("offset", "<i8"), ("line", "<i8"), ("file", "<i4"), ("length", "<i4"), ("label", "i1"), ("digest", "<u8")]
)
# Forks are stored with the columns, so a record without any is the same as before there were forks.
_FORKS = "forks of each completion, format 1"
_CHANNEL = "channel of the row, format 1"
_IMAGES = "images of the row, format 1"
Indices = NDArray[np.int64]


def sample_length(sample: Sample) -> int:
    return len(sample.prompt) + sum(len(completion.tokens) for completion in sample.completions)


def to_record(sample: Sample) -> bytes:
    completions = sample.completions
    forks = [completion.forks for completion in completions]
    stored = {**sample.columns, _FORKS: forks} if any(forks) else sample.columns
    if sample.channel is not None:
        stored = {**stored, _CHANNEL: sample.channel}
    if sample.images:
        images = [[each.digest.hex(), each.length, each.grid, each.source] for each in sample.images]
        stored = {**stored, _IMAGES: images}
    columns = json.dumps(stored, default=str).encode() if stored else b""
    lengths = [len(completion.tokens) for completion in completions] + [0] * (2 - len(completions))
    label = -1 if sample.label is None else int(sample.label)
    header = _HEADER.pack(sample.margin, label, len(columns), len(sample.prompt), *lengths)
    arrays = [
        sample.prompt,
        *(array for completion in completions for array in (completion.tokens, completion.weights)),
    ]
    return b"".join([header, *(array.tobytes() for array in arrays), columns])


def from_record(buffer: Any, offset: int, row: int) -> Sample:
    margin, label, column_bytes, prompt_length, *lengths = _HEADER.unpack_from(buffer, offset)
    offset += _HEADER.size

    def read(dtype: type, count: int) -> Any:
        nonlocal offset
        array: NDArray[Any] = np.frombuffer(buffer, dtype, count, offset).copy()
        offset += array.nbytes
        return array

    prompt = read(np.int32, prompt_length)
    completions = tuple(Completion(read(np.int32, length), read(np.float32, length)) for length in lengths if length)
    columns = json.loads(bytes(buffer[offset : offset + column_bytes])) if column_bytes else {}
    if completions and (forks := columns.pop(_FORKS, None)):
        completions = tuple(
            replace(completion, forks=tuple(starmap(Fork, own)))
            for completion, own in zip(completions, forks, strict=True)
        )
    channel = columns.pop(_CHANNEL, None)
    images = tuple(
        Image(bytes.fromhex(digest), length, tuple(grid), path)
        for digest, length, grid, path in columns.pop(_IMAGES, ())
    )
    return Sample(row, prompt, completions, None if label < 0 else bool(label), margin, columns, channel, images)


def trained_part(record: bytes) -> bytes:
    """What a fingerprint covers. A resumed run may turn channels on or off, and may find its images elsewhere."""
    if _CHANNEL.encode() not in record and _IMAGES.encode() not in record:
        return record
    sample = from_record(record, 0, 0)
    columns = sample.columns
    for image in sample.images:
        columns = json.loads(json.dumps(columns).replace(json.dumps(image.source), '""'))
    return to_record(replace(sample, columns=columns, channel=None, images=()))


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._samples = (folder / SAMPLES_FILE).open("wb")
        self._index = (folder / _INDEX_FILE).open("wb")
        self._offset = 0

    def append(self, record: bytes, file: int, line: int) -> None:
        _, label, _, *lengths = _HEADER.unpack_from(record)
        digest = hashlib.blake2b(trained_part(record), digest_size=8).digest()
        self._index.write(_ENTRY.pack(self._offset, line, file, sum(lengths), label, digest))
        self._offset += self._samples.write(record)

    def close(self) -> None:
        with self._index:
            self._samples.close()


class SampleStore:
    """While it lives, a shared lock tells other runs not to clear its folder away."""

    def __init__(self, folder: Path) -> None:
        with (folder / SAMPLES_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            # The map keeps a duplicate of the descriptor, and with it the lock.
            self.samples = np.memmap(file, np.uint8, "r")
        self.index = np.memmap(folder / _INDEX_FILE, _INDEX, "r")


class SampleSet:
    """Prepared samples, read from disk on demand.

    Attributes:
        files: The dataset and the name of each of the store's files. With them, a sample has its `origin`.
    """

    def __init__(self, store: SampleStore, members: Indices) -> None:
        self._store, self._members = store, members
        self.files: Sequence[tuple[str, str]] = ()

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, row: int) -> Sample:
        row = range(len(self))[row]
        entry = self._store.index[self._members[row]]
        sample = from_record(self._store.samples, int(entry["offset"]), row)
        if not self.files:
            return sample
        dataset, file = self.files[int(entry["file"])]
        return replace(sample, origin=Origin(dataset, file, int(entry["line"])))

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """Tokens in each row, with the prompt, and what a fork keeps, counted once."""
        return self._column("length").astype(np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any row's tokens, weights, label or columns, and with the order of rows."""
        return hashlib.sha256(self._column("digest").tobytes()).hexdigest()

    def label_counts(self, span: range | None = None) -> tuple[int, int]:
        """Desirable and undesirable rows."""
        labels = self._store.index["label"][self._members[span.start : span.stop] if span else self._members]
        return int((labels == 1).sum()), int((labels == 0).sum())

    def origin(self, row: int) -> tuple[int, int]:
        """The row's file, as an index into the report's `files`, and its line."""
        entry = self._store.index[self._members[row]]
        return int(entry["file"]), int(entry["line"])

    def _column(self, name: str) -> NDArray[Any]:
        return np.asarray(self._store.index[name][self._members])
