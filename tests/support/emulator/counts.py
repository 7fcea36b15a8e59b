"""Counts what costs a card time: the host waiting for it, kernel launches, collectives and graph captures."""

import contextlib
import sys
from collections import Counter
from dataclasses import dataclass, field

from tests.support.emulator.placement import DeviceFault, mark, mark_of, state


@dataclass
class Counts:
    """`syncs` is keyed by the line that waited and why; the others by operator. `.total()` sums any of them."""

    syncs: Counter = field(default_factory=Counter)
    launches: Counter = field(default_factory=Counter)
    collectives: Counter = field(default_factory=Counter)
    captures: Counter = field(default_factory=Counter)


_open = []
_syncs_so_far = 0


@contextlib.contextmanager
def counting():
    """The counts of a block. On a real card they stay empty, so a test that reads them asks for `cuda="emulated"`."""
    _open.append(Counts())
    try:
        yield _open[-1]
    finally:
        _open.pop()


def count(kind, name):
    for counts in () if kind == "launches" and state.fused else _open:
        getattr(counts, kind)[name] += 1


@contextlib.contextmanager
def fused(name):
    """Count the block's launches as one."""
    if state.graph is None:
        count("launches", name)
    before, state.fused = state.fused, True
    try:
        yield
    finally:
        state.fused = before


def sync(reason):
    global _syncs_so_far
    if state.graph is not None:
        raise DeviceFault(f"The host waited for the device ({reason}) while a graph was being captured.")
    _syncs_so_far += 1
    if _open:
        count("syncs", f"{_caller()} {reason}")


def note_copy_in_flight(host_tensor):
    mark(host_tensor, "arrives_after_sync", _syncs_so_far)


def require_arrived(host_tensor):
    if mark_of(host_tensor, "arrives_after_sync") == _syncs_so_far:
        raise DeviceFault("The host used a non-blocking copy from the device without waiting for it.")


def _caller():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(("swift_megatron.", "megatron.")):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "test"
