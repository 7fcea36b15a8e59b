"""Runs one training in a process of its own, and reads back its step time and peak memory."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
_LENGTH = "completions/mean_length"


@dataclass(frozen=True)
class Measurement:
    """The log lines of the steps after the warm-up."""

    lines: list[dict[str, Any]]

    @property
    def seconds(self) -> float:
        """The fastest step's. The steps read the same rows, and other programs on a machine only ever add time."""
        return min(line["step_time"] for line in self.lines)

    @property
    def gib(self) -> float:
        """The largest rank's peak: resident on a CPU, reserved on a GPU."""
        return max(line["memory(GiB)"] for line in self.lines)

    def __str__(self) -> str:
        text = ", ".join(f"{line['step_time']:.2f}" for line in self.lines) + f" s; {self.gib:.2f} GiB"
        # Sampled steps differ, and a run with shorter completions does less work.
        lengths = [f"{line[_LENGTH]:.1f}" for line in self.lines if _LENGTH in line]
        return f"{text}; completions of {', '.join(lengths)} tokens" if lengths else text


def _measure(command: list[str], folder: Path, environment: dict[str, str]) -> Measurement:
    environment = os.environ | environment
    result = subprocess.run([sys.executable, *command], cwd=ROOT, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-3000:]}")
    lines = [json.loads(line) for line in (folder / "logging.jsonl").read_text().splitlines()][1:]
    return Measurement(lines)


def measure_ours(task: str, flags: dict[str, Any], ranks: int = 1) -> Measurement:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fixed = {"dataset_shuffle": False, "logging_steps": 1, "save_strategy": "no", "report_to": []}
        fixed |= {"output_dir": str(folder / "run"), "add_version": False}
        fixed |= {} if task == "sft" else {"rlhf_type": task}
        (folder / "flags.json").write_text(json.dumps(fixed | flags))
        command = ["-m", "swift_megatron", "sft" if task == "sft" else "rlhf", str(folder / "flags.json")]
        return _measure(command, folder / "run", {"NPROC_PER_NODE": str(ranks)} if ranks > 1 else {})


def measure_trl(task: str, flags: dict[str, Any]) -> Measurement:
    with tempfile.TemporaryDirectory() as name:
        return _measure(["-m", "benchmarks.trl_side", task, name, json.dumps(flags)], Path(name), {})


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |")
    print(flush=True)
