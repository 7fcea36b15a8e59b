"""Prints the first and the last held-out reward of the newest run in the given folder, with standard errors."""

import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean, stdev


def mean_and_error(values: list[float]) -> str:
    return f"{mean(values):.2f} +- {stdev(values) / math.sqrt(len(values)):.2f}"


def main(folder: Path) -> None:
    samples = max(folder.rglob("eval_completions.jsonl"), key=lambda path: path.stat().st_mtime)
    rewards: dict[int, dict[tuple[str, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    with samples.open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            rewards[row["step"]][row["dataset"], row["row"]].append(row["reward"])
    # Completions of one prompt are alike, so the prompts are the independent observations.
    first, last = min(rewards), max(rewards)
    before, after = ([mean(rewards[step][prompt]) for prompt in rewards[first]] for step in (first, last))
    print(f"Reward on {len(before)} held-out prompts, with its standard error:")
    print(f"  step {first:>3}: {mean_and_error(before)}")
    print(f"  step {last:>3}: {mean_and_error(after)}")
    print(f"  gain:     {mean_and_error([new - old for old, new in zip(before, after, strict=True)])}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
