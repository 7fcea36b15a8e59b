"""The memory of the distillation loss, and a distillation step beside TRL's two trainers.

On a CPU: SmolLM2-360M into 135M. On a GPU: random weights in the shapes of a 1.5B and a 0.5B model.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import Measurement, measure_ours, measure_trl, print_table
from benchmarks.workloads import MODEL, SHAPE_1_5B, gsm8k_rows, random_model, random_rows, task_flags
from swift_megatron.ops.divergence import Divergence, TeacherHead, weighted_divergence
from swift_megatron.ops.logprobs import Projection

GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if GPU else "float32"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Qwen2.5-0.5B's shape.
SHAPE_0_5B = SHAPE_1_5B | {"hidden_size": 896, "intermediate_size": 4864}
SHAPE_0_5B |= {"num_hidden_layers": 24, "num_attention_heads": 14}
TRL_TRAINERS = {"distillation": "DistillationTrainer", "gkd": "GKDTrainer"}


def _peak_bytes() -> int:
    if GPU:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _loss_peak(tokens: int, vocabulary: int, width: int, teacher_width: int) -> int:
    """Beyond the operands and the buffer of the head's gradient, which training holds with any loss."""

    def operands(width: int) -> list[torch.Tensor]:
        # Logits of unit size: wider ones make denormal probabilities, which some CPUs multiply very slowly.
        return [
            torch.randn(rows, width, dtype=getattr(torch, DTYPE)).mul_(width**-0.25) for rows in (tokens, vocabulary)
        ]

    with torch.device("cuda" if GPU else "cpu"):
        hidden, weight = (each.requires_grad_() for each in operands(width))
        vars(weight)["main_grad"] = torch.zeros(weight.shape)
        teacher_hidden, teacher_weight = operands(teacher_width)
        targets, weights, grad = torch.randint(vocabulary, (tokens,)), torch.ones(tokens), torch.ones(())
    teacher, settings = TeacherHead(teacher_hidden, teacher_weight, vocabulary), Divergence(0.5, 0.9)

    def run() -> None:
        weighted_divergence(
            hidden, weight, Projection(vocabulary), teacher, settings, targets, weights, grad
        ).total.backward()

    if GPU:
        # Compiling tries the kernels out on tensors of its own.
        run()
        hidden.grad = None
        torch.cuda.reset_peak_memory_stats()
    before = _peak_bytes()
    run()
    return _peak_bytes() - before


def loss(arguments: argparse.Namespace) -> None:
    tokens, vocabulary = 8000, 150_000
    widths = (SHAPE_0_5B["hidden_size"], SHAPE_1_5B["hidden_size"]) if GPU else (128, 256)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        used = pool.submit(_loss_peak, tokens, vocabulary, *widths).result() / 2**30
    full = 2 * tokens * vocabulary * getattr(torch, DTYPE).itemsize / 2**30
    print(f"{tokens} tokens, a vocabulary of {vocabulary}, widths {widths[0]} and {widths[1]}")
    header = ["Loss and its gradients, GiB", f"Both models' full {DTYPE} logits, GiB", "Share"]
    print_table(header, [[used, full, f"{used / full:.1%}"]])


def _step_flags(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    count, length = arguments.rows, arguments.completion_tokens
    rows = gsm8k_rows("sft", arguments.data, count) if arguments.data else random_rows("sft", count, length, length)
    return task_flags("sft", rows * arguments.steps, count, folder) | {
        "model": arguments.model or random_model(folder / "student", **SHAPE_0_5B),
        "teacher_model": arguments.teacher_model or random_model(folder / "teacher", **SHAPE_1_5B),
        "torch_dtype": DTYPE,
        "lmbda": arguments.lmbda,
        "beta": 0.5,
        # The loss of TRL's GKDTrainer has no other.
        "temperature": 1.0,
        "max_completion_length": length,
    }


def _trl_runs(flags: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Measurement]:
    runs = {}
    # DistillationTrainer always samples.
    for task in TRL_TRAINERS if arguments.lmbda else ["gkd"]:
        for size in arguments.trl_sizes:
            for recompute in (False, True) if arguments.trl_with_checkpointing else (False,):
                name = f"{TRL_TRAINERS[task]}, micro-batch {size}" + ", checkpointing" * recompute
                try:
                    runs[name] = measure_trl(
                        task, flags | {"micro_batch_size": size, "gradient_checkpointing": recompute}
                    )
                except RuntimeError as error:
                    if "out of memory" not in str(error):
                        raise
                print(f"{name}: {runs.get(name, 'out of memory')}", flush=True)
    return runs


def step(arguments: argparse.Namespace) -> None:
    """We run before and after TRL, because a machine's speed drifts."""
    with tempfile.TemporaryDirectory() as name:
        flags = _step_flags(arguments, Path(name))

        def run_ours() -> Measurement:
            result = measure_ours("gkd", flags | {"max_tokens_per_microbatch": arguments.tokens})
            print(f"Ours, {arguments.tokens} tokens: {result}", flush=True)
            return result

        first, peers = run_ours(), _trl_runs(flags, arguments)
        ours = Measurement(first.lines + run_ours().lines)
    table: list[list[object]] = [["Ours", ours.seconds, ours.gib, ""]]
    table += [[name, each.seconds, each.gib, each.seconds / ours.seconds] for name, each in peers.items()]
    print_table(["Trainer", "s a step", "Peak GiB", "Our speed-up"], table)


def main() -> None:
    studies = {study.__name__: study for study in (loss, step)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--studies", nargs="+", choices=studies, default=list(studies))
    parser.add_argument("--data", type=Path, help="folder of gsm8k.jsonl; without it, random rows")
    parser.add_argument("--model", default=None if GPU else MODEL, help="without one, a random 0.5B model")
    parser.add_argument("--teacher_model", default=None if GPU else TEACHER, help="without one, a random 1.5B model")
    parser.add_argument("--lmbda", type=int, choices=(0, 1), default=1, help="1 samples the answers, and 0 reads them")
    parser.add_argument("--rows", type=int, default=64 if GPU else 8, help="rows a step")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, all on the same rows")
    parser.add_argument("--completion_tokens", type=int, default=128 if GPU else 64)
    parser.add_argument("--tokens", type=int, default=8192 if GPU else 600, help="our token budget")
    parser.add_argument("--trl_sizes", type=int, nargs="+", default=[16, 64] if GPU else [2, 8])
    parser.add_argument("--trl_with_checkpointing", action="store_true", help="also try TRL's slower default recompute")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, {torch.get_num_threads()} threads, {DTYPE}", flush=True)
    for study in arguments.studies:
        studies[study](arguments)


if __name__ == "__main__":
    main()
