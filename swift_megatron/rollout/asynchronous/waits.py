"""How long the trainer and the sampler wait for each other, and what follows from that."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

import torch

from swift_megatron.utils.metrics import Metric, mean

# Below this share of the run's time, more devices would change little.
_NOTABLE = 0.1


class Waits:
    """The trainer waits for "sampling" or for "rewards"; the servers wait for "weights"."""

    def __init__(self) -> None:
        self._recent: dict[str, float] = dict.fromkeys(("sampling", "rewards"), 0.0)
        self._totals: Counter[str] = Counter()
        self._since: float | None = None

    def add(self, cause: str, seconds: float) -> None:
        self._recent[cause] = self._recent.get(cause, 0.0) + seconds

    @contextlib.contextmanager
    def waiting_for(self, cause: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(cause, time.perf_counter() - start)

    def take(self) -> dict[str, Metric]:
        """One rollout's."""
        recent, self._recent = self._recent, dict.fromkeys(self._recent, 0.0)
        # The first rollout has nothing to overlap with, and so says nothing about the balance.
        if self._since is None:
            self._since = time.perf_counter()
        else:
            self._totals.update(recent)
        seconds = {"wait_time/trainer": recent["sampling"] + recent["rewards"], "wait_time/rewards": recent["rewards"]}
        seconds |= {"wait_time/sampler": recent["weights"]} if "weights" in recent else {}
        return {key: mean(torch.tensor(value, dtype=torch.float64)) for key, value in seconds.items()}

    def advice(self) -> str | None:
        if self._since is None or not self._totals:
            return None
        elapsed = time.perf_counter() - self._since
        return advice({cause: seconds / elapsed for cause, seconds in self._totals.items()})


def advice(shares: dict[str, float]) -> str:
    """From each wait's share of the time."""
    sampling, rewards, weights = shares["sampling"], shares["rewards"], shares.get("weights")
    if weights is None:
        facts = f"The trainer waited for rewards and tools {sampling + rewards:.0%} of the time."
        if sampling + rewards < _NOTABLE:
            return f"{facts} It samples on its own devices, so more of those would speed up both."
        return f"{facts} More devices would not shorten that: make those faster."
    facts = (
        f"The trainer waited for the sampler {sampling:.0%} of the time and for rewards {rewards:.0%}; "
        f"the sampler waited {weights:.0%}."
    )
    if max(sampling, rewards, weights) < _NOTABLE:
        return f"{facts} The two sides are balanced."
    if rewards >= max(sampling, _NOTABLE):
        return f"{facts} Make the rewards faster, or raise --max_staleness, before either side gets more devices."
    return f"{facts} Give the {'sampler' if sampling > weights else 'trainer'} more devices."
