"""Groups tensors into buckets, so that the number of transfers follows their bytes and not their count."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def plan_buckets(
    items: Iterable[T], size: Callable[[T], int], limit: int, must_end: Callable[[T], bool] | None = None
) -> list[list[T]]:
    """Runs of consecutive items, each as long as `limit` allows. An item above the limit gets a bucket of its own.

    Args:
        must_end: Whether nothing may follow an item in its bucket.
    """
    buckets: list[list[T]] = []
    room = -1
    for item in items:
        if size(item) > room:
            buckets.append([])
            room = limit
        buckets[-1].append(item)
        room = -1 if must_end and must_end(item) else room - size(item)
    return buckets


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
