"""Time spent and time left."""

import time


class RunClock:
    """Counts from its creation, so a resumed run is judged by the steps that it took itself."""

    def __init__(self, total_steps: int, first_step: int) -> None:
        self.total_steps = total_steps
        self._first_step = first_step
        self._start = time.monotonic()

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def remaining(self, step: int) -> float:
        return self.elapsed() * max(self.total_steps - step, 0) / max(step - self._first_step, 1)
