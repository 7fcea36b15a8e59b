"""Reads finished or running runs back from their folders."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_megatron.config.dataset_names import dataset_names, split_key
from swift_megatron.errors import UserError
from swift_megatron.reporting.html.samples import (
    EvaluationSamples,
    StepSample,
    as_number,
    evaluation_samples,
    training_samples,
)
from swift_megatron.reporting.jsonl import COMPLETIONS_FILE, EVAL_COMPLETIONS_FILE, LOG_FILE, read_records
from swift_megatron.utils.run_names import checkpoints_in, numbered

_VERSION = r"v(\d+)-.*"
# (step, value) by ascending step. A value that was not finite is NaN.
Curve = list[tuple[int, float]]


@dataclass(frozen=True)
class Run:
    """What a report shows of one run.

    Attributes:
        curves: By the log's key, `eval_` included. Those of one among several validation datasets are not here.
        dataset_curves: Those, by the dataset's name and then by the key without `eval_<name>_`.
        last_line: The log's line of the latest step.
        checkpoints: The steps that have one in the folder.
        damaged_lines: How many lines of the log could not be read.
    """

    name: str
    flags: dict[str, Any]
    curves: dict[str, Curve]
    dataset_curves: dict[str, dict[str, Curve]]
    last_line: dict[str, Any]
    checkpoints: set[int]
    completions: dict[int, StepSample]
    evaluations: EvaluationSamples
    damaged_lines: int

    @property
    def has_trained(self) -> bool:
        """Not so the folder of `megatron eval`, whose one line has only `eval_` keys."""
        return any(not key.startswith("eval_") for key in self.curves)

    def finite(self, key: str) -> Curve:
        return finite(self.curves.get(key, []))


def finite(curve: Curve) -> Curve:
    return [point for point in curve if math.isfinite(point[1])]


def load_runs(paths: Sequence[Path]) -> list[Run]:
    """The runs in `paths`. An output folder stands for all the `v<N>-...` runs in it."""
    try:
        folders = list(dict.fromkeys(folder.resolve() for path in paths for folder in _run_folders(path)))
        shared_parent = Path(os.path.commonpath([folder.parent for folder in folders]))
        if len(folders) == 1 and re.fullmatch(_VERSION, folders[0].name):
            # Its number and date alone would not say what the run is.
            shared_parent = shared_parent.parent
        return [_load(folder, str(folder.relative_to(shared_parent))) for folder in folders]
    except OSError as error:
        raise UserError(f"Could not read {error.filename}: {error.strerror}.") from error


def _run_folders(path: Path) -> list[Path]:
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Give a run's --output_dir.")
    if (path / LOG_FILE).is_file():
        return [path]
    # A user may have renamed a version after its number.
    versions = [child for _, child in reversed(numbered(path, _VERSION)) if (child / LOG_FILE).is_file()]
    if not versions:
        raise UserError(
            f"{path} holds no {LOG_FILE}, nor does a v<N>-... folder in it. "
            f"Give the --output_dir of a run that has logged at least one step."
        )
    return versions


def _load(folder: Path, name: str) -> Run:
    points: dict[str, dict[int, float]] = defaultdict(dict)
    last_line: dict[str, Any] = {}
    damaged_lines = 0
    for line in read_records(folder / LOG_FILE):
        if line is None:
            damaged_lines += 1
            continue
        last_line, step = line, line["step"]
        for key, value in line.items():
            if key != "step" and (value is None or type(value) in (int, float)):
                points[key][step] = as_number(value)
    if not last_line:
        raise UserError(
            f"{folder / LOG_FILE} has no JSON line with a numeric `step`. Give a run that has logged at least one step."
        )
    flags = _read_flags(folder / "args.json")
    specs = flags.get("val_dataset")
    names = dataset_names(list(map(str, specs))) if isinstance(specs, list) else []
    curves: dict[str, Curve] = {}
    dataset_curves: dict[str, dict[str, Curve]] = {}
    for key, values in points.items():
        dataset, own = split_key(key.removeprefix("eval_"), names if key.startswith("eval_") else [])
        if dataset:
            dataset_curves.setdefault(dataset, {})[own] = sorted(values.items())
        else:
            curves[key] = sorted(values.items())
    return Run(
        name,
        flags,
        curves,
        dataset_curves,
        last_line,
        {step for step, _ in checkpoints_in(folder)},
        training_samples(folder / COMPLETIONS_FILE),
        evaluation_samples(folder / EVAL_COMPLETIONS_FILE),
        damaged_lines,
    )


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
