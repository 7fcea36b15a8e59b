"""Whether the laptop GRPO recipe learns as much from stale rollouts. Other flags go to the recipe."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import ROOT, print_table

_LAST_STEPS = 5


def final_rewards(flags: list[str]) -> tuple[float, float]:
    """The held-out reward at the end, and the training reward of the last steps."""
    with tempfile.TemporaryDirectory() as name:
        command = ["bash", "examples/grpo/laptop.sh", "--output_dir", name, "--add_version", "false"]
        command += ["--save_strategy", "no", "--eval_on_start", "false", "--report_to", "none", *flags]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": path}, stdout=subprocess.DEVNULL, check=True)
        lines = [json.loads(line) for line in Path(name, "logging.jsonl").read_text().splitlines()]
    return lines[-1]["eval_reward"], statistics.mean(line["reward"] for line in lines[-_LAST_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--staleness", default="2")
    arguments, others = parser.parse_known_args()
    stale = ["--async_generate", "true", "--max_staleness", arguments.staleness]
    modes = {"Synchronous": [], f"Staleness {arguments.staleness}": stale}
    results: dict[str, list[tuple[float, float]]] = {mode: [] for mode in modes}
    for seed in map(str, arguments.seeds):
        for mode, flags in modes.items():
            results[mode].append(final_rewards(["--seed", seed, "--data_seed", seed, *flags, *others]))
            print(f"Seed {seed}, {mode}: {results[mode][-1]}", flush=True)
    table: list[list[object]] = [[mode] for mode in modes]
    for row, runs in zip(table, results.values(), strict=True):
        for values in zip(*runs, strict=True):
            error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan
            row += [statistics.mean(values), error]
    print_table(["Run", "Held-out reward", "Standard error", f"Last {_LAST_STEPS} steps", "Standard error"], table)


if __name__ == "__main__":
    main()
