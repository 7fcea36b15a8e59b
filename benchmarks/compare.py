"""Step time and peak memory of this package and TRL on the same model, rows, dtype and threads.

On a CPU: SmolLM2-135M on GSM8K. On a GPU: random weights in the shape of a 1.5B model, on random rows.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import Measurement, measure_ours, measure_trl, print_table
from benchmarks.workloads import (
    MODEL,
    ONLINE,
    SHAPE_1_5B,
    SMALL_SHAPES,
    gsm8k_rows,
    random_model,
    random_rows,
    small_model,
    task_flags,
)
from swift_megatron.config import TrainConfig
from swift_megatron.cpu.matmul import fast_matmuls, linear
from swift_megatron.tasks.setup import Setup

TASKS = ("sft", "dpo", "kto", "grpo", "rm", "orpo", "simpo", "cpo", "ppo")
GPU = torch.cuda.is_available()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, help="folder of gsm8k{,_pairs,_labelled}.jsonl; without it, random rows")
    parser.add_argument("--model", default=None if GPU else MODEL, help="without one, a random 1.5B model")
    parser.add_argument("--model_type", choices=SMALL_SHAPES, help="a small random model, in place of --model")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS[:4])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"] if GPU else ["float32", "bfloat16"])
    parser.add_argument("--rows", type=int, default=64 if GPU else 8, help="rows a step; GRPO and PPO take a quarter")
    parser.add_argument("--steps", type=int, default=5 if GPU else 2, help="timed steps, all on the same rows")
    parser.add_argument("--tokens", type=int, default=8192 if GPU else 600, help="our token budget, or the longest row")
    parser.add_argument("--trl_sizes", type=int, nargs="+", default=[4, 8, 16, 32] if GPU else [1, 2, 4, 8])
    parser.add_argument(
        "--trl_without_checkpointing", action="store_true", help="also turn off TRL's default recompute"
    )
    return parser.parse_args()


@torch.no_grad()
def matmul_rates(dtype: torch.dtype) -> dict[str, float]:
    """FLOP/s of square matrix products, by torch's default kernel and by the one we choose, which may be faster.

    A CPU without half precision multiplies in fp32 here too: torch's plain loop takes a minute and is no limit of ours.
    """
    size, device, seconds = (8192, "cuda", 1) if GPU else (2048, "cpu", 5)
    matrix, rates = torch.randn(size, size, dtype=dtype, device=device), {}
    for name, product in (("torch.matmul", torch.matmul), ("our kernel", linear)):
        times: list[float] = []
        with fast_matmuls(matrix.device, dtype):
            product(matrix, matrix)[0, 0].item()
            while sum(times) < seconds:
                start = time.perf_counter()
                product(matrix, matrix)[0, 0].item()
                times.append(time.perf_counter() - start)
        rates[f"{name}, fastest"] = 2 * size**3 / min(times)
        rates[f"{name}, sustained"] = 2 * size**3 * len(times) / sum(times)
    return rates


def longest_row(task: str, flags: dict[str, Any]) -> int:
    """In tokens. A prompt counts with all its completions, so that they share it."""
    rows = Setup.prepare(TrainConfig(task=task, **flags), world=1).data.train
    assert rows is not None
    return int(rows.lengths.max()) + flags.get("num_generations", 0) * flags.get("max_completion_length", 0)


def best_of_trl(task: str, flags: dict[str, object], sizes: list[int]) -> tuple[int, Measurement]:
    # KTO needs a second row in each micro-batch; a GRPO step has twice as many completions as other steps have rows.
    sizes = [2 * size for size in sizes] if task == "grpo" else [size for size in sizes if size > (task == "kto")]
    results = {}
    for size in sizes:
        try:
            results[size] = measure_trl(task, flags | {"micro_batch_size": size})
        except RuntimeError as error:
            if "out of memory" not in str(error) or not results:
                raise
            break
        print(f"{task}: TRL, micro-batch {size}: {results[size]}", flush=True)
    return min(results.items(), key=lambda item: item[1].seconds)


def compare(task: str, flags: dict[str, Any], arguments: argparse.Namespace) -> list[list[object]]:
    """The task's rows of the table. The sides take turns, twice each, because a machine's speed drifts."""
    budget, dtype = max(arguments.tokens, longest_row(task, flags)), getattr(torch, flags["torch_dtype"])
    rates, lines = [], []

    def run_ours() -> None:
        rates.append(matmul_rates(dtype))
        result = measure_ours(task, flags | {"max_tokens_per_microbatch": budget})
        rates.append(matmul_rates(dtype))
        print(f"{task}: ours, {budget} tokens: {result}", flush=True)
        lines.extend(result.lines)

    run_ours()
    best = None if task == "ppo" else best_of_trl(task, flags, arguments.trl_sizes)
    run_ours()
    peers = {}
    if best:
        size, first = best
        second = measure_trl(task, flags | {"micro_batch_size": size})
        print(f"{task}: TRL, micro-batch {size} again: {second}", flush=True)
        peers[f"micro-batch {size}"] = Measurement(first.lines + second.lines)
        if arguments.trl_without_checkpointing:
            plain = flags | {"micro_batch_size": size, "gradient_checkpointing": False}
            peers["and no checkpointing"] = measure_trl(task, plain)
    ours = Measurement(lines)
    achieved = max(line["flops_per_second"] for line in lines)
    for name in rates[0]:
        rate = max(each[name] for each in rates)
        print(f"{task}: {achieved / rate:.1%} of {rate / 1e9:.0f} GFLOP/s ({name})", flush=True)
    cells = [task, ours.seconds, ours.gib, f"{achieved / 1e9:.0f}"]
    table = [[*cells, name, each.seconds, each.gib, each.seconds / ours.seconds] for name, each in peers.items()]
    return table or [[*cells, "TRL has no PPO", "", "", ""]]


def main() -> None:
    arguments = parse_arguments()
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = small_model(folder / "model", arguments.model_type) if arguments.model_type else arguments.model
        model = model or random_model(folder / "model", **SHAPE_1_5B)
        for dtype in arguments.dtypes:
            print(dtype, flush=True)
            table = []
            for task in arguments.tasks:
                count = arguments.rows // 4 if task in ONLINE else arguments.rows
                rows = gsm8k_rows(task, arguments.data, count) if arguments.data else random_rows(task, count, 256, 256)
                flags = task_flags(task, rows * arguments.steps, count, folder) | {"model": model, "torch_dtype": dtype}
                table += compare(task, flags, arguments)
            ours = ["Our s", "Our GiB", "Our GFLOP/s"]
            print_table(["Task", *ours, "TRL", "TRL s", "TRL GiB", "Speed-up"], table)


if __name__ == "__main__":
    main()
