"""Wall time spent in each phase of a step."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with torch.profiler.record_function(name):
            yield
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        self._seconds[name] += time.perf_counter() - start

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)
