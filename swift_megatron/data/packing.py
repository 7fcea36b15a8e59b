"""Bin packing. Each function returns lists of indices into `sizes`; an item above the capacity sits alone."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence


def pack_tightly(sizes: Sequence[int], items: Iterable[int], capacity: int) -> list[list[int]]:
    """Few bins: each item, largest first, goes to the fullest bin that holds it."""
    bins: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for item in _largest_first(sizes, items):
        slot = bisect_left(rooms, (sizes[item], 0))
        if slot < len(rooms):
            room, number = rooms.pop(slot)
        else:
            room, number = capacity, len(bins)
            bins.append([])
        bins[number].append(item)
        insort(rooms, (room - sizes[item], number))
    return bins


def spread_evenly(sizes: Sequence[int], items: Iterable[int], count: int, most: int | None = None) -> list[list[int]]:
    """`count` bins of at most `most` items: each item, largest first, goes to the lightest bin."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for item in _largest_first(sizes, items):
        load, number = heapq.heappop(loads)
        bins[number].append(item)
        if len(bins[number]) != most:
            heapq.heappush(loads, (load + sizes[item], number))
    return bins


def _largest_first(sizes: Sequence[int], items: Iterable[int]) -> list[int]:
    return sorted(items, key=lambda item: -sizes[item])
