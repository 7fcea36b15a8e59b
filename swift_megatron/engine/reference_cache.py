"""Reference log-probs on disk, so that a run needs the reference model once or not at all."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from swift_megatron.data.cache import cache_root
from swift_megatron.engine.units import Unit, continuations_of, samples_of, with_token_values
from swift_megatron.errors import RunError
from swift_megatron.types import Floats

FORMAT_VERSION = 1


def _keys(units: list[Unit]) -> Iterator[tuple[bytes, int]]:
    """A digest and the length of each continuation."""
    for sample in samples_of(units):
        for each in sample.continuations:
            parts = (np.int64(len(sample.prompt)), sample.prompt, each.tokens, each.weights != 0)
            yield hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()[:16], len(each.tokens)


class ReferenceCache:
    """One file of float32s for one set of sequences, named after them, the reference's weights and their precision.

    A change to any of these names another file, and a file gets its name only when complete.
    """

    def __init__(self, steps: Iterable[list[Unit]], weights: str, precision: str) -> None:
        lengths = dict(entry for units in steps for entry in _keys(units))
        keys = sorted(lengths)
        stops = np.cumsum([lengths[key] for key in keys])
        self._slices = {key: slice(stop - lengths[key], stop) for key, stop in zip(keys, stops.tolist(), strict=True)}
        self._size = int(stops[-1])
        name = hashlib.sha256(f"{weights} {precision}".encode() + b"".join(keys)).hexdigest()
        self.path: Path = cache_root() / f"reference-v{FORMAT_VERSION}" / f"{name}.f32"

    def is_complete(self) -> bool:
        return self.path.exists() and self.path.stat().st_size == 4 * self._size

    def unscored(self, steps: Iterable[list[Unit]]) -> Iterator[list[Unit]]:
        """The steps, less the units that an earlier one had."""
        seen: set[bytes] = set()
        for units in steps:
            fresh = [unit for unit in units if not seen.issuperset(key for key, _ in _keys([unit]))]
            seen.update(key for key, _ in _keys(fresh))
            if fresh:
                yield fresh

    def write(self, scored: Iterable[list[Unit]], name: str) -> None:
        partial = self.path.with_suffix(f".{os.uname().nodename}-{os.getpid()}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                for units in scored:
                    for (key, _), each in zip(_keys(units), continuations_of(units), strict=True):
                        file.seek(4 * self._slices[key].start)
                        file.write(each.token_values[name].tobytes())
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        except OSError as error:
            raise RunError(
                f"{self.path.parent}: the reference log-probs cannot be stored: {error.strerror or error}. "
                "Free some space, or set SWIFT_MEGATRON_CACHE to a folder that can be written."
            ) from error
        finally:
            with suppress(OSError):
                partial.unlink()

    def annotate(self, units: list[Unit], name: str) -> list[Unit]:
        return with_token_values(units, name, [np.array(self._stored[self._slices[key]]) for key, _ in _keys(units)])

    @cached_property
    def _stored(self) -> Floats:
        """Mapped once, so the run goes on if the file is removed or replaced."""
        return np.memmap(self.path, np.float32, "r")
