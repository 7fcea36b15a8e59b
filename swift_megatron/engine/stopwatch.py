"""Time spent in each phase of a step. On CUDA it is read from events, so that the host need not wait at each phase."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch


class _HostEvent:
    def record(self) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._seconds - self._seconds)


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_cuda = device.type == "cuda"
        self._phases: list[tuple[str, Any, Any]] = []
        self._seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self._now()
        with torch.profiler.record_function(name):
            yield
        self._phases.append((name, start, self._now()))

    def wait(self) -> None:
        """Return once the device has finished every phase so far."""
        if self._on_cuda and self._phases:
            self._phases[-1][2].synchronize()
        for name, start, end in self._phases:
            self._seconds[name] += start.elapsed_time(end) / 1000
        self._phases = []

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        self.wait()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)

    def _now(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self._on_cuda else _HostEvent()
        event.record()
        return event
