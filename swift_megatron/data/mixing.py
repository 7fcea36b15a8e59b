"""`--interleave_prob`: which rows of each dataset an epoch has, and in what order.

`datasets.interleave_datasets` draws each row's dataset at random. Here each dataset gets what those draws give it on
average, evenly spread, so that all epochs have one length and every step has nearly the shares that were asked for.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import TypeVar

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.store import Indices, SampleSet
from swift_megatron.errors import ConfigError

T = TypeVar("T")
EACH_ROW_ONCE = "all_exhausted_without_replacement"
# Every rank holds an epoch's order.
_MOST_REPEATS = 10**8


def rows_per_epoch(sizes: Sequence[int], weights: Sequence[float], strategy: str) -> list[int]:
    """A dataset with any weight gets at least one."""
    if strategy == EACH_ROW_ONCE:
        return list(sizes)
    ends = [size / Fraction(weight) for size, weight in zip(sizes, weights, strict=True) if weight]
    end = min(ends) if strategy == "first_exhausted" else max(ends)
    return [max(1, round(end * Fraction(weight))) if weight else 0 for weight in weights]


class Mix:
    """Of stored datasets, each of which is one of the `spans` of the training set."""

    def __init__(self, spans: Sequence[range], weights: Sequence[float], strategy: str) -> None:
        self.spans, self._strategy = spans, strategy
        self.counts = rows_per_epoch(list(map(len, spans)), weights, strategy)
        # Rows for each unit of time. At its count, a dataset lasts exactly to the end of the epoch.
        self._rates = weights if strategy == EACH_ROW_ONCE else self.counts
        self._turns: dict[tuple[int, int], Indices] = {}
        if sum(self.counts) - spans[-1].stop > _MOST_REPEATS:
            raise ConfigError(
                f"--stopping_strategy {strategy} would repeat more than {_MOST_REPEATS:,} rows in an epoch, until the "
                "dataset that lasts longest has run out. Raise its --interleave_prob, or use first_exhausted."
            )

    def epoch(self, number: int, seed: int | None) -> Indices:
        """The rows of that epoch, in order. Without a seed, each dataset's rows come in file order."""
        # NumPy promises that RandomState's sequences never change.
        chance = None if seed is None else np.random.RandomState([seed, number, 0])
        rows, times = [], []
        for dataset, (span, count, rate) in enumerate(zip(self.spans, self.counts, self._rates, strict=True)):
            copies, rest = divmod(count, len(span))
            # The rows that do not fill a copy of the dataset go on where the last epoch's ended.
            partial = (number * rest + np.arange(rest)) % len(span)
            whole = np.tile(np.arange(len(span)), copies)
            if seed is not None and chance:
                partial = chance.permutation(self._turn(dataset, seed)[partial]) if rest else partial
                whole = chance.random_sample((copies, len(span))).argsort(kind="stable").ravel()
            rows.append(span.start + np.concatenate([whole, partial]))
            times.append((np.arange(count) + (chance.random_sample(count) if chance else 0.5)) / (rate or 1))
        return np.concatenate(rows)[np.concatenate(times).argsort(kind="stable")]

    def label_counts(self, samples: SampleSet) -> tuple[int, int]:
        """The desirable and undesirable rows of an average epoch."""
        parts = zip(self.spans, self.counts, strict=True)
        totals = np.sum([np.multiply(samples.label_counts(span), count / len(span)) for span, count in parts], axis=0)
        return round(totals[0]), round(totals[1])

    def summary_lines(self, names: Sequence[str], lengths: Indices) -> list[str]:
        parts = list(zip(names, self.spans, self.counts, strict=True))
        tokens = [count * lengths[span.start : span.stop].mean() for _, span, count in parts]
        lines = [f"Mix: {sum(self.counts):,} rows an epoch, by {self._strategy}"]
        for (name, span, count), own in zip(parts, tokens, strict=True):
            fate = f"{count - len(span):,} of them repeats" if count > len(span) else "each once"
            if count < len(span):
                fate = f"{len(span) - count:,} left out" + " until later epochs" * (count > 0)
            shares = f"{count / sum(self.counts):.1%} of the rows, {own / sum(tokens):.1%} of the tokens"
            lines.append(f"  {name}: {shares} ({count:,} an epoch, {fate})")
        return lines

    def _turn(self, dataset: int, seed: int) -> Indices:
        """The order in which a dataset's rows take their turn, over the epochs, to be among the rest."""
        if (dataset, seed) not in self._turns:
            self._turns[dataset, seed] = np.random.RandomState([seed, dataset, 1]).permutation(len(self.spans[dataset]))
        return self._turns[dataset, seed]


def interleave(streams: Sequence[Iterable[T]], weights: Sequence[float]) -> Iterator[T]:
    """Evenly by weight, until all have ended. Only the stream whose turn it is gets read."""
    unread = list(map(iter, streams))
    turns = [(0.5 / weight, number, 0) for number, weight in enumerate(weights) if weight]
    heapq.heapify(turns)
    while turns:
        _, number, taken = heapq.heappop(turns)
        for item in itertools.islice(unread[number], 1):
            yield item
            heapq.heappush(turns, ((taken + 1.5) / weights[number], number, taken + 1))


def streamed_summary_lines(names: Sequence[str], config: TrainConfig) -> list[str]:
    weights = list(map(Fraction, config.interleave_prob))
    end = "waits for the others" if config.stopping_strategy == EACH_ROW_ONCE else "starts again"
    shares = (
        f"  {name}: {float(own / sum(weights)):.1%} of the rows" for name, own in zip(names, weights, strict=True)
    )
    return [f"Mix: a dataset that runs out {end}", *shares]
