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


def _trl_settings(arguments: argparse.Namespace) -> dict[str, tuple[str, dict[str, Any]]]:
    # DistillationTrainer always samples.
    tasks = TRL_TRAINERS if arguments.lmbda else ["gkd"]
    recomputes = (False, True) if arguments.trl_with_checkpointing else (False,)
    return {
        f"{TRL_TRAINERS[task]}, micro-batch {size}" + ", checkpointing" * recompute: (
            task,
            {"micro_batch_size": size, "gradient_checkpointing": recompute},
        )
        for task in tasks
        for size in getattr(arguments, f"{task}_sizes")
        for recompute in recomputes
    }


def step(arguments: argparse.Namespace) -> None:
    """We and TRL's fastest setting take two turns each, because a machine's speed drifts."""
    settings = _trl_settings(arguments)
    results: dict[str, Measurement] = {}
    with tempfile.TemporaryDirectory() as folder:
        flags = _step_flags(arguments, Path(folder))

        def run(name: str) -> None:
            if name in settings:
                result = measure_trl(settings[name][0], flags | settings[name][1])
            else:
                result = measure_ours("gkd", flags | {"max_tokens_per_microbatch": arguments.tokens})
            print(f"{name}: {result}", flush=True)
            results[name] = Measurement(results.get(name, Measurement([])).lines + result.lines)

        run("Ours")
        for name in settings:
            try:
                run(name)
            except RuntimeError as error:
                if "out of memory" not in str(error):
                    raise
                print(f"{name}: out of memory", flush=True)
        run("Ours")
        run(min(settings.keys() & results.keys(), key=lambda name: results[name].seconds))
    ours = results["Ours"].seconds
    table: list[list[object]] = [[name, each.seconds, each.gib, each.seconds / ours] for name, each in results.items()]
    print_table(["Trainer", "s a step", "Peak GiB", "Time as a multiple of ours"], table)


def main() -> None:
    studies = {study.__name__: study for study in (loss, step)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--studies", nargs="+", choices=studies, default=list(studies))
    parser.add_argument("--data", type=Path, help="folder of gsm8k.jsonl; without it, random rows")
    parser.add_argument("--model", default=None if GPU else MODEL, help="without one, a random 0.5B model")
    parser.add_argument("--teacher_model", default=None if GPU else TEACHER, help="without one, a random 1.5B model")
    parser.add_argument("--lmbda", type=int, choices=(0, 1), default=1, help="1 samples the answers, and 0 reads them")
    parser.add_argument("--rows", type=int, default=64 if GPU else 8, help="rows a step")
    parser.add_argument("--steps", type=int, default=2 if GPU else 1, help="timed steps, all on the same rows")
    parser.add_argument("--completion_tokens", type=int, default=128 if GPU else 64)
    parser.add_argument("--tokens", type=int, default=8192 if GPU else 600, help="our token budget")
    # GKDTrainer samples each micro-batch apart, so small ones only slow it down.
    for task, sizes in (("distillation", [16, 64] if GPU else [2]), ("gkd", [32] if GPU else [8])):
        described = f"micro-batch sizes to try for {TRL_TRAINERS[task]}"
        parser.add_argument(f"--{task}_sizes", type=int, nargs="*", default=sizes, help=described)
    parser.add_argument("--trl_with_checkpointing", action="store_true", help="also try TRL's slower default recompute")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, {torch.get_num_threads()} threads, {DTYPE}", flush=True)
    for study in arguments.studies:
        studies[study](arguments)


if __name__ == "__main__":
    main()
