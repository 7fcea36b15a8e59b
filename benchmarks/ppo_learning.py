"""How fast PPO and GRPO learn a toy reward on a tiny random model, with their defaults and with those taken apart."""

import argparse
import contextlib
import io
import json
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import print_table
from swift_megatron import TrainConfig, train
from tests.support.models import make_rows, save_tiny_model
from tests.support.rewards import low_ids

RUNS: dict[str, dict[str, Any]] = {
    "GRPO": {"task": "grpo"},
    "GRPO, `--num_iterations 4`": {"task": "grpo", "num_iterations": 4},
    "PPO": {"task": "ppo"},
    "PPO, `--num_ppo_epochs 1`": {"task": "ppo", "num_ppo_epochs": 1},
    "PPO, `--num_ppo_epochs 1 --kl_coef 0`": {"task": "ppo", "num_ppo_epochs": 1, "kl_coef": 0},
    "PPO, `--train_iters 160`": {"task": "ppo", "train_iters": 160},
}
SHARED: dict[str, Any] = {
    "train_iters": 40,
    "global_batch_size": 16,
    "micro_batch_size": 16,
    "max_completion_length": 8,
}
SHARED |= {"lr": 1e-2, "lr_decay_style": "constant", "torch_dtype": "float32", "num_generations_eval": 4}


def held_out_reward(config: TrainConfig) -> float:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        folder = train(config, make_rows("grpo", 64, 0), make_rows("grpo", 32, 1), reward_funcs=[low_ids])
    return json.loads((folder / "logging.jsonl").read_text().splitlines()[-1])["eval_reward"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    seeds, table = parser.parse_args().seeds, []
    with tempfile.TemporaryDirectory() as name:
        model = save_tiny_model(Path(name, "model"), num_hidden_layers=2)
        files = {"model": model, "output_dir": Path(name, "runs"), "save_strategy": "no", "report_to": []}
        for title, flags in RUNS.items():
            configs = [TrainConfig(**SHARED | files | flags, seed=seed) for seed in seeds]
            rewards = list(map(held_out_reward, configs))
            error = statistics.stdev(rewards) / math.sqrt(len(seeds)) if len(seeds) > 1 else math.nan
            rollouts = configs[0].train_iters // configs[0].steps_per_rollout
            table.append([title, configs[0].train_iters, rollouts, statistics.mean(rewards), error])
    print_table(["Run", "Steps", "Rollouts", "Held-out reward", "Standard error"], table)


if __name__ == "__main__":
    main()
