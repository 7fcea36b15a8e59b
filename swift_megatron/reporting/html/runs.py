"""Reads finished or running runs back from their folders."""

import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from swift_megatron.errors import UserError
from swift_megatron.reporting.jsonl import COMPLETIONS_FILE, LOG_FILE, read_records
from swift_megatron.utils.run_names import numbered

SAMPLED_STEPS = 6
SAMPLES_PER_STEP = 6

T = TypeVar("T")
# (step, value) by ascending step. A value that was not finite is NaN.
Curve = list[tuple[int, float]]


@dataclass(frozen=True)
class Run:
    """What a report shows of one run.

    Attributes:
        last_line: The log's line of the latest step.
        completions: A sample of each sampled step's completions, best reward first.
        failures: For each of those steps, how many episodes were dropped for each cause.
        damaged_lines: How many lines of the log could not be read.
    """

    name: str
    flags: dict[str, Any]
    curves: dict[str, Curve]
    last_line: dict[str, Any]
    completions: dict[int, list[dict[str, Any]]]
    failures: dict[int, Counter[str]]
    damaged_lines: int


def load_runs(paths: Sequence[Path]) -> list[Run]:
    """The runs in `paths`. An output folder stands for all the `v<N>-...` runs in it."""
    try:
        folders = list(dict.fromkeys(folder.resolve() for path in paths for folder in _run_folders(path)))
        shared_parent = Path(os.path.commonpath([folder.parent for folder in folders]))
        return [_load(folder, str(folder.relative_to(shared_parent))) for folder in folders]
    except OSError as error:
        raise UserError(f"Could not read {error.filename}: {error.strerror}.") from error


def as_number(value: Any) -> float:
    """A logged number, or NaN for null and for anything that is not a finite number."""
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else math.nan


def shown_rows(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Which of a step's completions a report shows."""
    return _spread(sorted(rows, key=_best_first), SAMPLES_PER_STEP)


def _run_folders(path: Path) -> list[Path]:
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Give a run's --output_dir.")
    if (path / LOG_FILE).is_file():
        return [path]
    # A user may have renamed a version after its number.
    versions = [child for _, child in reversed(numbered(path, r"v(\d+)-.*")) if (child / LOG_FILE).is_file()]
    if not versions:
        raise UserError(
            f"{path} holds no {LOG_FILE}, nor does a v<N>-... folder in it. "
            f"Give the --output_dir of a run that has logged at least one step."
        )
    return versions


def _load(folder: Path, name: str) -> Run:
    points: dict[str, dict[int, float]] = {}
    last_line: dict[str, Any] = {}
    damaged_lines = 0
    for line in read_records(folder / LOG_FILE):
        if line is None:
            damaged_lines += 1
            continue
        last_line = line
        for key, value in line.items():
            if key != "step" and (value is None or type(value) in (int, float)):
                points.setdefault(key, {})[line["step"]] = as_number(value)
    if not last_line:
        raise UserError(
            f"{folder / LOG_FILE} has no JSON line with a numeric `step`. Give a run that has logged at least one step."
        )
    curves = {key: sorted(values.items()) for key, values in points.items()}
    rows = _rows_of_sampled_steps(folder / COMPLETIONS_FILE)
    completions = {step: shown_rows(found) for step, found in rows.items()}
    failures = {step: Counter(str(row["failure"]) for row in rows[step] if row.get("failure")) for step in rows}
    return Run(name, _read_flags(folder / "args.json"), curves, last_line, completions, failures, damaged_lines)


def _read_flags(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    remedy = "Restore it, or move it away to get a report without flags."
    try:
        flags = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. {remedy}") from error
    if not isinstance(flags, dict):
        raise UserError(f"{path} is not a JSON object of flags. {remedy}")
    return flags


def _rows_of_sampled_steps(path: Path) -> dict[int, list[dict[str, Any]]]:
    # The file can be far larger than memory: one pass picks the steps and another keeps only their rows.
    steps = _spread(sorted({row["step"] for row in read_records(path) if row}), SAMPLED_STEPS)
    rows: dict[int, list[dict[str, Any]]] = {step: [] for step in steps}
    for row in read_records(path):
        if row and row["step"] in rows:
            rows[row["step"]].append(row)
    return rows


def _best_first(row: dict[str, Any]) -> float:
    reward = as_number(row.get("reward"))
    return math.inf if math.isnan(reward) else -reward


def _spread(items: list[T], count: int) -> list[T]:
    """Up to `count` evenly spaced items, the first and the last among them."""
    if len(items) <= count:
        return items
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]
