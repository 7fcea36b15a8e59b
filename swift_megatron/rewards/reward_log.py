"""What a reward reports beside its scores, through TRL's `log_metric` and `log_extra`."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

LOG_KEYWORDS = ("log_metric", "log_extra")


@dataclass
class RewardLog:
    """One batch's reports.

    Attributes:
        extras: Columns for `completions.jsonl`, each with one JSON value for every completion.
    """

    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def log_metric(self, name: str, value: float) -> None:
        if not math.isnan(number := float(value)):
            self.metrics[str(name)].append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras[str(column)] += json.loads(json.dumps(list(values), default=_as_json, skipkeys=True))

    def keywords(self) -> dict[str, Callable[..., None]]:
        return {name: getattr(self, name) for name in LOG_KEYWORDS}

    def absorb(self, other: "RewardLog", reward: str) -> None:
        """Add another reward's reports. A column that is taken gets that reward's name before it."""
        for name, values in other.metrics.items():
            self.metrics[name] += values
        for column, cells in other.extras.items():
            self.extras[f"{reward}/{column}" if column in self.extras else column] = cells

    def rows(self, count: int) -> list["Reported"]:
        means = {name: sum(values) / len(values) for name, values in self.metrics.items()}
        return [Reported(means, {name: cells[index] for name, cells in self.extras.items()}) for index in range(count)]


@dataclass(frozen=True)
class Reported:
    """One completion's share of a log: its batch's mean of each metric, and its own cell of each column."""

    metrics: dict[str, float]
    extras: dict[str, Any]


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
