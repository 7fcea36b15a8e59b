"""Chooses the completions that a report shows, from files that can be far larger than memory."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from swift_megatron.reporting.jsonl import parse_record

SAMPLED_STEPS = 6
SAMPLES_PER_STEP = 6
# Of each validation dataset, and fewer when there are many.
_FOLLOWED_PROMPTS = 6
_FOLLOWED_IN_ALL = 18
_ANSWERS_OF_ONE_EVALUATION = 3
_LEADING_STEP = re.compile(rb'\{"step": (\d{1,18})[,}]')

T = TypeVar("T")
Row = dict[str, Any]


class StepSample(NamedTuple):
    """One step's training completions. `failures` counts the dropped episodes by their cause."""

    rows: list[Row]
    total: int
    failures: Counter[str]


class Answers(NamedTuple):
    """Some of the `total` completions of one prompt in one evaluation. `reward` is the mean of all."""

    rows: list[Row]
    total: int
    reward: float


@dataclass(frozen=True)
class FollowedDataset:
    """A few prompts of a validation dataset, each with its answers by step.

    Attributes:
        changes: For every prompt, its mean reward in the last evaluation less that in the first; NaN if unknown.
    """

    name: str
    prompts: list[dict[int, Answers]]
    changes: list[float]


@dataclass(frozen=True)
class EvaluationSamples:
    """`finish_reasons` counts all the completions of the last of `steps`."""

    steps: list[int] = field(default_factory=list)
    datasets: list[FollowedDataset] = field(default_factory=list)
    finish_reasons: Counter[str] = field(default_factory=Counter)


class _Seen(NamedTuple):
    """All that is kept of a row until it is known whether the page shows it."""

    offset: int
    reward: float
    has_thumbnails: bool


class _StepFile:
    """Finds each step's lines without parsing them, so that only the steps shown cost time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # For each step, the first and the last offset of its lines.
        self._spans: dict[int, tuple[int, int]] = {}
        for offset, line in self._lines(0) if path.exists() else ():
            # A last line without its end may be half written.
            if line.endswith(b"\n") and (leading := _LEADING_STEP.match(line)):
                step = int(leading[1])
            elif row := parse_record(line):
                step = row["step"]
            else:
                continue
            self._spans[step] = self._spans.get(step, (offset,))[0], offset
        self.steps = sorted(self._spans)

    def rows(self, step: int) -> Iterator[tuple[int, Row]]:
        first, last = self._spans[step]
        for offset, line in self._lines(first):
            if offset > last:
                return
            if (row := parse_record(line)) and row["step"] == step:
                yield offset, row

    def row_at(self, offset: int) -> Row:
        # A resumed run may have rewritten the file since.
        return parse_record(next(self._lines(offset), (0, b""))[1]) or {}

    def _lines(self, offset: int) -> Iterator[tuple[int, bytes]]:
        with self._path.open("rb") as file:
            file.seek(offset)
            for line in file:
                yield offset, line
                offset += len(line)


def as_number(value: Any) -> float:
    """A logged number, or NaN for null and for anything that is not a finite number."""
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else math.nan


def spread(items: list[T], count: int) -> list[T]:
    """Up to `count` evenly spaced items, the first and the last among them."""
    if len(items) <= count:
        return items
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]


def shown_rows(rows: Sequence[Row]) -> list[Row]:
    """Which of a step's training completions a report shows."""
    return spread(sorted(rows, key=lambda row: _best_first(as_number(row.get("reward")))), SAMPLES_PER_STEP)


def training_samples(path: Path) -> dict[int, StepSample]:
    file, samples = _StepFile(path), {}
    for step in spread(file.steps, SAMPLED_STEPS):
        if rows := [row for _, row in file.rows(step)]:
            failures = Counter(str(row["failure"]) for row in rows if row.get("failure"))
            samples[step] = StepSample(shown_rows(rows), len(rows), failures)
    return samples


def evaluation_samples(path: Path) -> EvaluationSamples:
    file = _StepFile(path)
    # By dataset, then prompt, then step.
    seen: dict[str, dict[str, dict[int, list[_Seen]]]] = {}
    reasons: dict[int, Counter[str]] = {}
    for step in spread(file.steps, SAMPLED_STEPS):
        for offset, row in file.rows(step):
            prompt = str((row.get("file"), row["row"]) if "row" in row else row.get("prompt"))
            own = seen.setdefault(str(row.get("dataset", "")), {}).setdefault(prompt, {}).setdefault(step, [])
            own.append(_Seen(offset, as_number(row.get("reward")), "thumbnails" in row))
            reasons.setdefault(step, Counter())[str(row.get("finish_reason"))] += 1
    if not (steps := list(reasons)):
        return EvaluationSamples()
    count = max(2, min(_FOLLOWED_PROMPTS, _FOLLOWED_IN_ALL // len(seen)))
    datasets = [_follow(file, name, list(prompts.values()), steps, count) for name, prompts in seen.items()]
    return EvaluationSamples(steps, datasets, reasons[steps[-1]])


def _follow(
    file: _StepFile, name: str, prompts: list[dict[int, list[_Seen]]], steps: list[int], count: int
) -> FollowedDataset:
    """From the prompt that gained most to the one that lost most; after one evaluation, from the best to the worst."""

    def reward(prompt: dict[int, list[_Seen]], step: int) -> float:
        return _mean_reward(prompt.get(step, []))

    def change(prompt: dict[int, list[_Seen]]) -> float:
        return reward(prompt, steps[-1]) - reward(prompt, steps[0])

    def answers(seen: list[_Seen]) -> Answers:
        mean = _mean_reward(seen)
        if len(steps) > 1:
            # The typical one.
            chosen = [min(seen, key=lambda each: _best_first(-abs(each.reward - mean)))]
        else:
            chosen = spread(sorted(seen, key=lambda each: _best_first(each.reward)), _ANSWERS_OF_ONE_EVALUATION)
        rows = [file.row_at(each.offset) for each in chosen]
        # Only a prompt's first completion holds them.
        pictured = file.row_at(seen[0].offset) if seen[0].has_thumbnails else {}
        for row in rows:
            if pictured and row.get("images") == pictured.get("images"):
                row["thumbnails"] = pictured.get("thumbnails")
        return Answers(rows, len(seen), mean)

    with_pictures = [each for each in prompts if any(seen[0].has_thumbnails for seen in each.values())]
    ranked = sorted(
        with_pictures or prompts, key=lambda each: (_best_first(change(each)), _best_first(reward(each, steps[-1])))
    )
    followed = [{step: answers(seen) for step, seen in each.items()} for each in spread(ranked, count)]
    return FollowedDataset(name, followed, list(map(change, prompts)))


def _mean_reward(seen: Sequence[_Seen]) -> float:
    return statistics.fmean([each.reward for each in seen if not math.isnan(each.reward)] or [math.nan])


def _best_first(reward: float) -> float:
    return math.inf if math.isnan(reward) else -reward
