"""The data cursor: an endless order of rows that depends only on the data, the seed and the position."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.store import Indices, SampleSet, sample_length
from swift_megatron.data.packing import pack_in_order, pack_tightly
from swift_megatron.data.prepare import PreparedData
from swift_megatron.errors import ConfigError
from swift_megatron.types import Sample
from swift_megatron.utils.background import in_background

# Rows that are shuffled together when streaming, and packed together always.
WINDOW = 1000


class SampleStream(Protocol):
    """Serves units, epoch after epoch. A unit is one row, or with `--packing` one pack of rows.

    A thread reads the next rows while these train. What it has read is no part of `position`.
    """

    position: int
    pack_groups_per_epoch: int | None

    def take(self, count: int) -> list[list[Sample]]:
        """The next `count` units, across as many ends of an epoch as it takes."""

    def seek(self, position: int) -> None:
        """Go on as if `position` units had been served."""


def open_stream(config: TrainConfig, data: PreparedData) -> SampleStream:
    seed = config.data_seed if config.dataset_shuffle and config.train_dataloader_shuffle else None
    capacity = (config.packing_length or data.max_length) if config.packing else None
    budget = config.max_tokens_per_microbatch
    if capacity and budget and capacity > budget:
        raise ConfigError(
            f"A pack holds up to {capacity} tokens, but a micro-batch holds {budget} and packs are never split. "
            f"Raise --max_tokens_per_microbatch to {capacity}, or lower --packing_length and --max_length."
        )
    if data.train is not None:
        return _StoredStream(data.train, seed, capacity)
    assert data.live is not None
    return _LiveStream(data.live, seed, capacity)


def _order(count: int, seed: int | None, *occasion: int) -> Indices:
    # NumPy promises that RandomState's sequences never change, so a run resumes in the same order after an upgrade.
    return np.arange(count) if seed is None else np.random.RandomState([seed, *occasion]).permutation(count)


def _pack(lengths: Sequence[int], capacity: int, seed: int | None) -> list[list[int]]:
    return (pack_in_order if seed is None else pack_tightly)(lengths, range(len(lengths)), capacity)


class _StoredStream:
    def __init__(self, samples: SampleSet, seed: int | None, capacity: int | None) -> None:
        self._samples, self._seed = samples, seed
        # Unit u is rows[bounds[u] : bounds[u + 1]]. Packs are made once, so that all epochs have the same length.
        self._rows, self._bounds = np.arange(len(samples)), np.arange(len(samples) + 1)
        if capacity is not None:
            self._rows, bounds = _order(len(samples), seed), [0]
            for start in range(0, len(samples), WINDOW):
                window = self._rows[start : start + WINDOW]
                packs = _pack(samples.lengths[window].tolist(), capacity, seed)
                window[:] = window[np.concatenate(packs)]
                bounds += [start + end for end in itertools.accumulate(map(len, packs))]
            self._bounds = np.array(bounds)
        self.pack_groups_per_epoch: int | None = len(self._bounds) - 1
        self.position = 0
        self._epoch, self._order = -1, np.arange(0)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[range, Future[list[list[Sample]]]] = {}

    def take(self, count: int) -> list[list[Sample]]:
        wanted = range(self.position, self.position + count)
        self.position += count
        pack_groups = self._ahead.get(wanted) or self._reader.submit(self._read, wanted)
        following = range(self.position, self.position + count)
        self._ahead = {following: self._reader.submit(self._read, following)}
        return pack_groups.result()

    def seek(self, position: int) -> None:
        self.position = position

    def _read(self, positions: range) -> list[list[Sample]]:
        return [self._pack_group(position) for position in positions]

    def _pack_group(self, position: int) -> list[Sample]:
        pack_groups = len(self._bounds) - 1
        epoch, offset = divmod(position, pack_groups)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, _order(pack_groups, self._seed, epoch)
        pack_group = self._order[offset]
        return [
            self._samples[row] for row in self._rows[self._bounds[pack_group] : self._bounds[pack_group + 1]].tolist()
        ]


class _LiveStream:
    def __init__(self, samples: Iterable[Sample], seed: int | None, capacity: int | None) -> None:
        self._samples, self._seed, self._capacity = samples, seed, capacity
        self.pack_groups_per_epoch: int | None = None
        self.position = 0
        self._pack_groups = self._read()

    def take(self, count: int) -> list[list[Sample]]:
        self.position += count
        return list(itertools.islice(self._pack_groups, count))

    def seek(self, position: int) -> None:
        """Reads and tokenises every row before `position`: there is no index to jump with."""
        if position < self.position:
            self.position, self._pack_groups = 0, self._read()
        for _ in itertools.islice(self._pack_groups, position - self.position):
            pass
        self.position = position

    def _read(self) -> Iterator[list[Sample]]:
        """A fault in the window ahead is raised only when training reaches that window."""
        windows = self._windows()
        ahead = in_background(windows.__next__)
        while True:
            pack_groups = ahead.result()
            ahead = in_background(windows.__next__)
            yield from pack_groups

    def _windows(self) -> Iterator[list[list[Sample]]]:
        for epoch in itertools.count():
            samples = iter(self._samples)
            for number in itertools.count():
                if not (window := list(itertools.islice(samples, WINDOW))):
                    break
                pack_groups = [[row] for row in range(len(window))]
                if self._capacity is not None:
                    pack_groups = _pack([sample_length(sample) for sample in window], self._capacity, self._seed)
                yield [
                    [window[row] for row in pack_groups[pack_group]]
                    for pack_group in _order(len(pack_groups), self._seed, epoch, number)
                ]
