"""The data cursor: an endless order of rows that depends only on the data, the seed and the position."""

import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.store import Indices, SampleSet, sample_length, to_record, trained_part
from swift_megatron.data.mixing import Mix
from swift_megatron.data.packing import pack_tightly
from swift_megatron.data.prepare import PreparedData
from swift_megatron.errors import CheckpointError, ConfigError
from swift_megatron.types import Sample
from swift_megatron.utils.background import in_background
from swift_megatron.utils.buckets import plan_buckets

# Rows that are shuffled together when streaming, and packed together always.
WINDOW = 1000
PackGroup = list[Sample]


class SampleStream:
    """Serves pack groups, epoch after epoch. A pack group is one row, or with `--packing` one pack of rows.

    A thread reads the next rows while these train. What it has read is no part of `position`.
    """

    def __init__(self, read_from: Callable[[int], Iterator[PackGroup]], pack_groups_per_epoch: int | None) -> None:
        self._read_from, self.pack_groups_per_epoch = read_from, pack_groups_per_epoch
        self.seek(0)

    def take(self, count: int) -> list[PackGroup]:
        """The next `count` pack groups, across as many ends of an epoch as it takes."""
        self.position += count
        return list(itertools.islice(self._groups, count))

    def seek(self, position: int) -> None:
        """Go on as if `position` pack groups had been served."""
        self._groups, self.position = self._read_from(position), position


class LiveStream(SampleStream):
    """Nobody has seen streamed rows ahead of time, so they are compared by a checksum of those that were served.

    Attributes:
        served: How many pack groups the checksum covers, and the checksum.
        expected: What `served` was when the run that is resumed was saved.
    """

    def __init__(self, read: Callable[[], Iterator[PackGroup]]) -> None:
        self.served = self.expected = (0, 0)
        super().__init__(lambda _: map(self._noted, read()), None)

    def seek(self, position: int) -> None:
        """Reads and tokenises every row before `position`: there is no index to jump with."""
        self.served = (0, 0)
        super().seek(position)
        deque(itertools.islice(self._groups, position), maxlen=0)

    def _noted(self, group: PackGroup) -> PackGroup:
        count, checksum = self.served
        for sample in group:
            checksum = zlib.crc32(trained_part(to_record(sample)), checksum)
        self.served = (count + 1, checksum)
        if self.served[0] == self.expected[0] and self.served != self.expected:
            raise CheckpointError(
                "The streamed rows differ from those that the checkpoint was trained on. Give the same data in the "
                "same order, or start a new run from its weights."
            )
        return group


def open_stream(config: TrainConfig, data: PreparedData) -> SampleStream:
    seed = config.data_seed if config.dataset_shuffle and config.train_dataloader_shuffle else None
    capacity = (config.packing_length or data.max_length) if config.packing else None
    budget = config.max_tokens_per_microbatch
    if capacity and budget and capacity > budget:
        raise ConfigError(
            f"A pack holds up to {capacity} tokens, but a micro-batch holds {budget} and packs are never split. "
            f"Raise --max_tokens_per_microbatch to {capacity}, or lower --packing_length and --max_length."
        )
    if data.train is not None and data.mix:
        return _mixed_stream(data.train, data.mix, seed, capacity, config.global_batch_size)
    if data.train is not None:
        return _stored_stream(data.train, seed, capacity, config.global_batch_size)
    assert data.live is not None
    return LiveStream(partial(_read_live, data.live, seed, capacity))


def _order(count: int, seed: int | None, *occasion: int) -> Indices:
    # NumPy promises that RandomState's sequences never change, so a run resumes in the same order after an upgrade.
    return np.arange(count) if seed is None else np.random.RandomState([seed, *occasion]).permutation(count)


def _pack(lengths: Sequence[int], capacity: int, seed: int | None) -> list[list[int]]:
    rows = range(len(lengths))
    return plan_buckets(rows, lengths.__getitem__, capacity) if seed is None else pack_tightly(lengths, rows, capacity)


def _read_ahead(batches: Iterator[list[PackGroup]]) -> Iterator[PackGroup]:
    """A fault in the batch ahead is raised only when training reaches that batch."""
    ahead = in_background(batches.__next__)
    while True:
        batch = deque(ahead.result())
        ahead = in_background(batches.__next__)
        while batch:
            # A served row is not kept.
            yield batch.popleft()


def _stored_stream(samples: SampleSet, seed: int | None, capacity: int | None, batch_size: int) -> SampleStream:
    # Group g is rows[bounds[g] : bounds[g + 1]]. Packs are made once, so that all epochs have the same length.
    rows, bounds = np.arange(len(samples)), np.arange(len(samples) + 1)
    if capacity is not None:
        rows, sizes = _order(len(samples), seed), [0]
        for window in np.split(rows, range(WINDOW, len(rows), WINDOW)):
            packs = _pack(samples.lengths[window].tolist(), capacity, seed)
            window[:] = window[np.concatenate(packs)]
            sizes += map(len, packs)
        bounds = np.cumsum(sizes)
    per_epoch = len(bounds) - 1

    def read_from(position: int) -> Iterator[PackGroup]:
        epoch, offset = divmod(position, per_epoch)
        orders = (_order(per_epoch, seed, each)[offset if each == epoch else 0 :] for each in itertools.count(epoch))
        members = (rows[bounds[group] : bounds[group + 1]].tolist() for order in orders for group in order)
        return _read_stored(samples, members, batch_size)

    return SampleStream(read_from, per_epoch)


def _mixed_stream(
    samples: SampleSet, mix: Mix, seed: int | None, capacity: int | None, batch_size: int
) -> SampleStream:
    """Each epoch has other rows, and so its own packs. The first one's count stands for that of every epoch."""

    def groups_from(first: int, offset: int = 0) -> Iterator[list[int]]:
        for epoch in itertools.count(first):
            yield from groups_of(epoch, offset if epoch == first else 0)

    def groups_of(epoch: int, offset: int = 0) -> Iterator[list[int]]:
        rows = mix.epoch(epoch, seed)[offset:]
        for number, window in enumerate(np.split(rows, range(WINDOW, len(rows), WINDOW))):
            if capacity is None:
                yield from window[:, None].tolist()
                continue
            packs = _pack(samples.lengths[window].tolist(), capacity, seed)
            yield from (window[packs[pack]].tolist() for pack in _order(len(packs), seed, epoch, number, 2))

    per_epoch = sum(mix.counts) if capacity is None else sum(1 for _ in groups_of(0))

    def read_from(position: int) -> Iterator[PackGroup]:
        if capacity is None:
            return _read_stored(samples, groups_from(*divmod(position, per_epoch)), batch_size)
        return _read_stored(samples, itertools.islice(groups_from(0), position, None), batch_size)

    return SampleStream(read_from, per_epoch)


def _read_stored(samples: SampleSet, members: Iterator[list[int]], batch_size: int) -> Iterator[PackGroup]:
    groups = ([samples[row] for row in group] for group in members)
    return _read_ahead(list(itertools.islice(groups, batch_size)) for _ in itertools.count())


def _read_live(samples: Iterable[Sample], seed: int | None, capacity: int | None) -> Iterator[PackGroup]:
    return _read_ahead(_windows(samples, seed, capacity))


def _windows(samples: Iterable[Sample], seed: int | None, capacity: int | None) -> Iterator[list[PackGroup]]:
    for epoch in itertools.count():
        unread = iter(samples)
        for number in itertools.count():
            if not (window := list(itertools.islice(unread, WINDOW))):
                break
            groups = [[row] for row in range(len(window))]
            if capacity is not None:
                groups = _pack([sample_length(sample) for sample in window], capacity, seed)
            yield [[window[row] for row in groups[group]] for group in _order(len(groups), seed, epoch, number)]
