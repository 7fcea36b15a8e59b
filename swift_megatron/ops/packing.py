"""Where each token of a pack sits and which keys it may see.

A pack is a row of segments. A segment sees itself causally and, if it has one, the whole of its prefix segment and
all that this one sees: so the segments are the nodes of prefix trees. Context parallelism only
changes which queries a rank holds.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
from numpy.typing import NDArray

from swift_megatron.cpu.attention import Tile

Indices = NDArray[np.int64]
# Gathering a query and merging its output once more moves about as much memory as copying this many keys.
_KEYS_FOR_A_QUERY = 4


@dataclass(frozen=True)
class Segment:
    length: int
    prefix: int | None = None


@dataclass(frozen=True)
class PackLayout:
    """One rank's share of a pack, as spans whose last query is aligned with their last key.

    Attributes:
        tokens: [t] index in the pack of each token on this rank.
        positions: [t] position of each in its own sequence.
        segments: [t] segment of each.
        query_lengths: Queries in each span; the spans cover this rank's tokens in order.
        key_lengths: Keys in each span.
        keys: Row of each span's keys among all ranks' tokens, rank after rank. None when they are the queries.
        longest_sequence: Of the whole pack, so that all ranks choose their collectives alike.
        pack: The whole pack's segments, padding included.
    """

    tokens: Indices
    positions: Indices
    segments: Indices
    query_lengths: list[int]
    key_lengths: list[int]
    keys: Indices | None
    longest_sequence: int
    pack: Sequence[Segment]

    def tiles(self) -> list[Tile]:
        """The same attention without gathering keys. Causal tiles come first, and neighbours meet a prefix together."""
        own: list[Tile] = []
        readers: dict[tuple[int, int], list[slice]] = {}
        for start, count, keys in self._spans():
            own.append(Tile(slice(start, start + count), slice(int(keys[-count]), int(keys[-1]) + 1), causal=True))
            earlier = keys[:-count]
            for run in np.split(earlier, np.flatnonzero(np.diff(earlier) != 1) + 1) if len(earlier) else ():
                rows = readers.setdefault((int(run[0]), int(run[-1]) + 1), [])
                if rows and rows[-1].stop == start:
                    rows[-1] = slice(rows[-1].start, start + count)
                else:
                    rows.append(slice(start, start + count))
        return own + [Tile(each, slice(*run), causal=False) for run, rows in readers.items() for each in rows]

    def shared_prefixes(self) -> list[list[tuple[Indices, Indices]]]:
        """The keys that come before the spans' own, in blocks: the rows of some queries, and of keys that all see.

        Blocks come in rounds, within which no query occurs twice. Mostly one round has each prefix whole. In a deep
        tree that would repeat the keys near the root for each leaf, so the prefixes are sorted and halved again and
        again, and what a half has in common becomes a block. That takes at most log2(prefixes) + 1 rounds.
        """
        readers: dict[bytes, list[Indices]] = {}
        for start, count, keys in self._spans():
            if len(keys) > count:
                readers.setdefault(keys[:-count].tobytes(), []).append(np.arange(start, start + count))
        rounds: dict[int, list[tuple[Indices, Indices]]] = {}

        def cover(prefixes: list[bytes], done: int, number: int) -> None:
            first, last = (np.frombuffer(prefixes[end], np.int64)[done:] for end in (0, -1))
            common = int((first[: len(last)] == last[: len(first)]).cumprod().sum())
            rows = np.concatenate([each for prefix in prefixes for each in readers[prefix]])
            if common and (len(prefixes) == 1 or common * (len(prefixes) - 1) > _KEYS_FOR_A_QUERY * len(rows)):
                rounds.setdefault(number, []).append((rows, first[:common]))
                done, number = done + common, number + 1
            if half := len(prefixes) // 2:
                cover(prefixes[:half], done, number)
                cover(prefixes[half:], done, number)

        if readers:
            cover(sorted(readers), 0, 0)
        return list(rounds.values())

    def in_window(self, window: int, most_queries: int | None = None) -> "PackLayout":
        """The same attention without the keys that a window hides from a whole span. Long spans can be cut first."""
        query_lengths, span_keys = [], []
        for _, count, keys in self._spans():
            for first in range(0, count, most_queries or count):
                query_lengths.append(min(most_queries or count, count - first))
                own = len(keys) - count + first
                span_keys.append(keys[max(own - window + 1, 0) : own + query_lengths[-1]])
        key_lengths = list(map(len, span_keys))
        plain = self.keys is None and key_lengths == query_lengths
        return dataclasses.replace(
            self,
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            keys=None if plain else np.concatenate(span_keys),
        )

    def _spans(self) -> Iterator[tuple[int, int, Indices]]:
        """Each span's first query, its number of queries, and its keys."""
        all_keys = np.arange(len(self.tokens)) if self.keys is None else self.keys
        keys = np.split(all_keys, np.cumsum(self.key_lengths)[:-1])
        return zip(accumulate(self.query_lengths, initial=0), self.query_lengths, keys, strict=False)


def prefixes_of(segments: Sequence[Segment], index: int) -> list[int]:
    """The segments that come before one in its sequence, in order."""
    prefixes = [index]
    while (prefix := segments[prefixes[-1]].prefix) is not None:
        prefixes.append(prefix)
    return prefixes[:0:-1]


def first_positions(segments: Sequence[Segment]) -> list[int]:
    """Where in its sequence each segment starts."""
    firsts: list[int] = []
    for segment in segments:
        firsts.append(0 if segment.prefix is None else firsts[segment.prefix] + segments[segment.prefix].length)
    return firsts


def cut_off_starts(segments: Sequence[Segment], count: int) -> list[Segment]:
    """The same tokens in the same order, where the rest of a sequence no longer sees its first `count`."""
    cut: list[Segment] = []
    # For each of `segments`, the new one that its children follow.
    rests: list[int | None] = []
    for segment, first in zip(segments, first_positions(segments), strict=True):
        start = min(max(count - first, 0), segment.length)
        rest = None if segment.prefix is None else rests[segment.prefix]
        if start:
            cut.append(Segment(start))
        if start < segment.length:
            cut.append(Segment(segment.length - start, rest))
            rest = len(cut) - 1
        rests.append(rest)
    return cut


def previous_rows(layout: PackLayout, cp_size: int) -> Indices:
    """[t] row of each token's predecessor among all ranks' tokens, rank after rank. A first token gets its own."""
    total = sum(segment.length for segment in layout.pack)
    previous, start = np.arange(total) - 1, 0
    lasts: list[int | None] = []
    for segment in layout.pack:
        last = None if segment.prefix is None else lasts[segment.prefix]
        if segment.length:
            previous[start] = start if last is None else last
            start += segment.length
            last = start - 1
        lasts.append(last)
    return gathered_rows(total, cp_size)[previous[layout.tokens]]


def _shares(total: int, ranks: int, rank: int) -> list[tuple[int, int]]:
    if ranks == 1:
        return [(0, total)]
    # An early and a late chunk each, because late queries see more keys.
    size = total // (2 * ranks)
    return [(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * ranks - 1 - rank)]


def _tokens_of(total: int, ranks: int, rank: int) -> Indices:
    return np.concatenate([np.arange(start, stop) for start, stop in _shares(total, ranks, rank)])


def gathered_rows(total: int, ranks: int) -> Indices:
    """The row of each token of a pack among all ranks' tokens, rank after rank."""
    return np.argsort(np.concatenate([_tokens_of(total, ranks, rank) for rank in range(ranks)]))


def lay_out(segments: Sequence[Segment], cp_size: int = 1, cp_rank: int = 0) -> PackLayout:
    """With `cp_size` above 1 the segments must add up to a multiple of twice that."""
    lengths = np.array([segment.length for segment in segments], dtype=np.int64)
    stops = np.cumsum(lengths)
    starts, total = stops - lengths, int(stops[-1])
    offsets = np.array(first_positions(segments))
    owner = np.repeat(np.arange(len(segments)), lengths)

    query_lengths: list[int] = []
    span_keys: list[list[Indices]] = []
    for low, high in _shares(total, cp_size, cp_rank):
        previous = None
        for index in np.unique(owner[low:high]):
            prefix = segments[index].prefix
            start, stop = max(low, starts[index]), min(high, stops[index])
            if prefix is not None and prefix == previous:
                # A segment and its child right behind it are one plain causal sequence.
                query_lengths[-1] += int(stop - start)
            else:
                query_lengths.append(int(stop - start))
                span_keys.append([np.arange(starts[each], stops[each]) for each in prefixes_of(segments, index)])
            span_keys[-1].append(np.arange(starts[index], stop))
            previous = index

    tokens = _tokens_of(total, cp_size, cp_rank)
    gathered_row = gathered_rows(total, cp_size)
    key_lengths = [sum(map(len, keys)) for keys in span_keys]
    plain = cp_size == 1 and key_lengths == query_lengths
    return PackLayout(
        tokens=tokens,
        positions=(np.arange(total) - starts[owner] + offsets[owner])[tokens],
        segments=owner[tokens],
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        keys=None if plain else gathered_row[np.concatenate(list(chain(*span_keys)))],
        longest_sequence=int((offsets + lengths).max()),
        pack=segments,
    )
