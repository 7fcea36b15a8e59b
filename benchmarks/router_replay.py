"""The gap between the sampler's and the trainer's log-probs in bf16, with and without router replay."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import measure_ours, print_table
from benchmarks.workloads import random_rows, task_flags

SHAPE = {"num_hidden_layers": 4, "hidden_size": 64, "moe_intermediate_size": 16}
SHAPE |= {"num_experts": 32, "num_experts_per_tok": 4}
_COLUMNS = {
    "KL (k3)": "rollout_correction/k3_kl",
    "Gap of a completion's mean log-prob": "rollout_correction/log_ppl_abs_diff",
    "Free routing differs": "router_replay/mismatch",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="without one, a random Qwen3-MoE")
    parser.add_argument("--steps", type=int, default=1, help="of 32 completions each")
    parser.add_argument("--ranks", type=int, default=1, help="they share out the experts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        from tests.support.models import save_tiny_model

        model = arguments.model or save_tiny_model(Path(name, "model"), "qwen3_moe", mlp_only_layers=[], **SHAPE)
        flags = task_flags("grpo", random_rows("grpo", 4 * arguments.steps, 32, 0), 4, Path(name))
        # The weights stay as they are, so both runs sample the same completions.
        flags |= {"model": str(model), "torch_dtype": "bfloat16", "lr": 0.0, "beta": 0.0, "micro_batch_size": 32}
        flags |= {"log_rollout_offpolicy_metrics": True, "expert_model_parallel_size": arguments.ranks}
        table: list[list[object]] = []
        for mode in ("disabled", "R3"):
            lines = measure_ours("grpo", flags | {"router_replay_mode": mode}, arguments.ranks).lines
            means = [key in lines[0] and statistics.mean(line[key] for line in lines) for key in _COLUMNS.values()]
            tokens = round(32 * sum(line["completions/mean_length"] for line in lines))
            table.append([mode, tokens, *("" if each is False else f"{each:.3g}" for each in means)])
    print_table(["`--router_replay_mode`", "Sampled tokens", *_COLUMNS], table)


if __name__ == "__main__":
    main()
