"""Metrics that stay a sum and a count, a maximum or a minimum until they are printed.

Recording one reads no value back from the device and talks to no other rank.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

Reduction = Literal["mean", "sum", "max", "min"]
# A metric as plain numbers, ready to cross ranks or go into a checkpoint.
MetricState = dict[str, tuple[Reduction, float, float]]


@dataclass(frozen=True)
class Metric:
    """A float64 statistic of `count` values. For a mean, `total` is their sum."""

    reduction: Reduction
    total: Tensor
    count: Tensor

    @classmethod
    def of(cls, reduction: Reduction, values: Tensor, mask: Tensor | None = None) -> "Metric":
        neutral = {"max": -math.inf, "min": math.inf}.get(reduction, 0.0)
        values = values.detach().double().reshape(-1)
        mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask.reshape(-1)
        # Select instead of multiplying: a masked-out NaN times zero is still NaN.
        kept = torch.cat([torch.where(mask, values, neutral), values.new_full((1,), neutral)])
        total = kept.max() if reduction == "max" else kept.min() if reduction == "min" else kept.sum()
        return cls(reduction, total, mask.sum(dtype=torch.float64))

    def __add__(self, other: "Metric") -> "Metric":
        combine = {"max": torch.maximum, "min": torch.minimum}.get(self.reduction, torch.add)
        return Metric(self.reduction, combine(self.total, other.total), self.count + other.count)


mean = partial(Metric.of, "mean")
total = partial(Metric.of, "sum")
maximum = partial(Metric.of, "max")
minimum = partial(Metric.of, "min")


class MetricWindow:
    """One rank's metrics since the last log line."""

    def __init__(self, state: MetricState | None = None) -> None:
        self._earlier: MetricState = dict(state or {})
        self._metrics: dict[str, Metric] = {}

    def add(self, metrics: Mapping[str, Metric]) -> None:
        for key, metric in metrics.items():
            self._metrics[key] = self._metrics[key] + metric if key in self._metrics else metric

    def state(self) -> MetricState:
        """Reads the device once."""
        numbers = [each for metric in self._metrics.values() for each in (metric.total, metric.count)]
        on_device = [number for number in numbers if not number.is_cpu]
        read = iter(torch.stack(on_device).tolist() if on_device else ())
        values = iter([float(number) if number.is_cpu else next(read) for number in numbers])
        own = {key: (metric.reduction, next(values), next(values)) for key, metric in self._metrics.items()}
        return merge([self._earlier, own])


def merge(states: Iterable[MetricState]) -> MetricState:
    """Combine the states of several ranks or windows."""
    merged: MetricState = {}
    for state in states:
        for key, (reduction, value, count) in state.items():
            if key in merged:
                _, earlier, earlier_count = merged[key]
                if reduction in ("mean", "sum") or math.isnan(value + earlier) and count and earlier_count:
                    value = earlier + value
                else:
                    value = max(earlier, value) if reduction == "max" else min(earlier, value)
                count += earlier_count
            merged[key] = (reduction, value, count)
    return merged


def resolve(state: MetricState) -> dict[str, float]:
    """The value of each metric. One that counted nothing is left out: never NaN, never an invented 0."""
    return {
        key: value / count if reduction == "mean" else value
        for key, (reduction, value, count) in state.items()
        if count > 0
    }
