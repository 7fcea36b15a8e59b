"""The metrics of each `--val_dataset`, which share a window and a collective with the pooled ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from swift_megatron.data.validation import ValidationRows
from swift_megatron.utils.metrics import MetricState, merge

T = TypeVar("T")
Values = dict[str, float]
# Stands between a dataset's name and a key until the line is written. No name holds it.
_MARK = "\0"


@dataclass(frozen=True)
class LossTerm:
    """This rank's `share` of one summand of the metric `key`, which the step has divided by `count`."""

    key: str
    share: float
    count: int


@dataclass(frozen=True)
class Measured:
    """This rank's metrics of some rows, taken as one step. `terms` is None if a row's values depend on the others."""

    state: MetricState
    terms: Sequence[LossTerm] | None


def of_dataset(name: str, metrics: Mapping[str, T]) -> dict[str, T]:
    return {f"{name}{_MARK}{key}": metric for key, metric in metrics.items()}


def evaluation_values(reduced: Mapping[str, float], custom_log: Callable[[Values], Values]) -> Values:
    """An evaluation's part of a log line, without `eval_`: the pooled keys, and then `<name>_<key>`."""
    parts: dict[str, Values] = {"": {}}
    for marked, value in reduced.items():
        name, key = marked.split(_MARK, 1) if _MARK in marked else ("", marked)
        parts.setdefault(name, {})[key] = value
    line = dict(custom_log(parts.pop("")))
    for name, values in parts.items():
        for key, value in custom_log(values).items():
            prefix = name
            # Only a plugin's or a channel's key can be in the way: the names avoid those that are built in.
            while f"{prefix}_{key}" in line:
                prefix += "_data"
            line[f"{prefix}_{key}"] = value
    return line


def measure_datasets(validation: ValidationRows, measure: Callable[[range], Measured]) -> MetricState:
    """Each dataset is a step of its own, as it would be alone. The pooled rows take another only if they must."""
    own = {name: measure(rows) for name, rows in validation.datasets.items()}
    parts = {name: rows for name in own if (rows := validation.pooled_part(name))}
    pooled = None
    if len(parts) == 1:
        pooled = own[next(iter(parts))].state
    elif parts and all(each.terms is not None for each in own.values()):
        whole = {rows: own[name] for name, rows in validation.datasets.items()}
        pooled = _pool([whole.get(rows) or measure(rows) for rows in parts.values()])
    pooled = measure(validation.pooled).state if pooled is None else pooled
    return merge([pooled, *(of_dataset(name, each.state) for name, each in own.items())])


def _pool(steps: Sequence[Measured]) -> MetricState | None:
    """The metrics that one step over all their rows would give. Only the losses are not sums and counts already."""
    terms = [each.terms for each in steps if each.terms is not None]
    if len(terms) < len(steps):
        return None
    pooled, shares = merge(each.state for each in steps), dict[str, float]()
    for alike in zip(*terms, strict=True):
        share = sum(term.share * term.count for term in alike) / max(1, sum(term.count for term in alike))
        shares[alike[0].key] = shares.get(alike[0].key, 0.0) + share
    for key in shares.keys() & pooled.keys():
        # Over all ranks, each step has given such a key the count 1.
        pooled[key] = ("mean", shares[key], pooled[key][2] / len(steps))
    return pooled
