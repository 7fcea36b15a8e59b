"""GRPO's update on episodes whose history is rewritten at each turn: as a prefix tree, and as separate sequences."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measure import measure_ours, print_table
from benchmarks.scaling import SHAPE
from benchmarks.workloads import random_model, random_rows, task_flags

_PLUGIN = str(Path(__file__).with_name("rewritten_episodes.py"))
_WAYS = {
    "`--share_prompts false`": {"share_prompts": False},
    "Default flags": {},
    "The group in one micro-batch": {"max_tokens_per_microbatch": 1 << 20},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shape = {"system": 1000, "turns": 8, "observation": 32, "reasoning": 48, "answer": 16}
    for name, default in shape.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--steps", type=int, default=1, help="the fastest counts")
    parser.add_argument("--model", help="without one, two random layers of SmolLM2-135M's width")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model = arguments.model or random_model(Path(name, "model"), **SHAPE | {"num_hidden_layers": 2})
        flags = task_flags("grpo", random_rows("grpo", arguments.steps, 2, 0), 1, Path(name))
        flags |= {"model": model, "torch_dtype": "float32", "beta": 0.0, "log_completions": False}
        flags |= {"external_plugins": [*flags["external_plugins"], _PLUGIN], "tools": ["look_up"]}
        flags["episode_shape"] = [getattr(arguments, each) for each in shape]
        results = {}
        for way, own in _WAYS.items():
            results[way] = measure_ours("grpo", flags | own)
            print(f"{way}: {results[way]}", flush=True)
    separate = next(iter(results.values())).seconds
    table: list[list[object]] = []
    for way, result in results.items():
        line = result.lines[0]
        # Equal norms show that each way has computed the same update.
        checks = round(line.get("tokens_saved", 0)), f"{line['grad_norm']:.6g}"
        table.append([way, result.seconds, separate / result.seconds, result.gib, *checks])
    print_table(["8 episodes", "Update, s", "Speed-up", "GiB", "Tokens saved", "Gradient norm"], table)


if __name__ == "__main__":
    main()
