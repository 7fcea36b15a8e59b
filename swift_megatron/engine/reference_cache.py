"""Reference log-probs on disk, so that a run needs the reference model once or not at all."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from swift_megatron.data.cache.folders import CACHE_REMEDY, cache_root
from swift_megatron.engine.batching.step_batch import Batch, StepBatch
from swift_megatron.errors import RunError
from swift_megatron.types import Floats
from swift_megatron.utils.system import os_errors_as, replacing

FORMAT_VERSION = 1
# This stamp and a CRC-32 of the floats end the file. The first release wrote the floats alone.
_CHECKSUM_STAMP = b"crc32 v1"
_ROUNDING = 1e-3


def _keys(step_batch: StepBatch) -> Iterator[tuple[bytes, int]]:
    """A digest and the length of each completion."""
    for sample in step_batch.samples:
        for each in sample.completions:
            parts = (
                np.int64(len(sample.prompt)),
                sample.prompt,
                each.tokens,
                each.weights != 0,
                np.array(each.forks, np.int64),
            )
            yield hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()[:16], len(each.tokens)


class ReferenceCache:
    """One file of float32s for one set of sequences, named after them, the reference's weights and their precision.

    A change to any of these names another file, and a file gets its name only when complete.
    """

    def __init__(self, steps: Iterable[StepBatch], weights: str, precision: str) -> None:
        lengths = dict(entry for step_batch in steps for entry in _keys(step_batch))
        keys = sorted(lengths)
        stops = np.cumsum([lengths[key] for key in keys])
        self._slices = {key: slice(stop - lengths[key], stop) for key, stop in zip(keys, stops.tolist(), strict=True)}
        self._size = int(stops[-1])
        name = hashlib.sha256(f"{weights} {precision}".encode() + b"".join(keys)).hexdigest()
        self.path: Path = cache_root() / f"reference-v{FORMAT_VERSION}" / f"{name}.f32"
        self._stored: Floats | None = None

    def is_complete(self) -> bool:
        """Check the file, and map it, so that the run goes on if it is removed or replaced."""
        try:
            stored = np.memmap(self.path, np.uint8, "r")
        except (OSError, ValueError):
            return False
        floats, trailer = stored[: 4 * self._size], stored[4 * self._size :].tobytes()
        if len(floats) < 4 * self._size:
            return False
        values = floats.view(np.float32)
        if not (trailer == _trailer(floats) if trailer else self._plausible(values)):
            return False
        self._stored = values
        return True

    def _plausible(self, values: Floats) -> bool:
        """For a file without a checksum: no log-prob is above 0, and no completion is certain."""
        in_range = np.isfinite(values).all() and values.max() <= _ROUNDING
        return bool(in_range) and all(values[span].any() for span in self._slices.values() if span.start < span.stop)

    def unscored(self, steps: Iterable[StepBatch]) -> Iterator[StepBatch]:
        """The steps, less the pack groups that an earlier one had."""
        seen: set[bytes] = set()
        for step_batch in steps:
            fresh = StepBatch(
                group for group in step_batch if not seen.issuperset(key for key, _ in _keys(StepBatch([group])))
            )
            seen.update(key for key, _ in _keys(fresh))
            if fresh:
                yield fresh

    def write(self, scored: Iterable[StepBatch], name: str) -> None:
        with os_errors_as(RunError, f"{self.path.parent}: the reference log-probs cannot be stored", CACHE_REMEDY):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path, f".{os.uname().nodename}-{os.getpid()}") as draft, draft.open("wb") as file:
                for step_batch in scored:
                    for (key, _), each in zip(_keys(step_batch), step_batch.completions, strict=True):
                        file.seek(4 * self._slices[key].start)
                        file.write(each.token_values[name].tobytes())
                file.flush()
                file.seek(0, os.SEEK_END)
                file.write(_trailer(np.memmap(draft, np.uint8, "r")))

    def compute_token_values(self, step_batch: Batch, name: str) -> Batch:
        if self._stored is None:
            self.is_complete()
        stored = self._stored
        assert stored is not None
        return step_batch.with_token_values(name, [np.array(stored[self._slices[key]]) for key, _ in _keys(step_batch)])


def _trailer(floats: NDArray[np.uint8]) -> bytes:
    return _CHECKSUM_STAMP + zlib.crc32(floats.data).to_bytes(4, "little")
