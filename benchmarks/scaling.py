"""How time and memory follow shared prompts, the step's size, the vocabulary and the layout."""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.measure import measure_ours, print_table
from benchmarks.workloads import random_model, random_rows, task_flags

# SmolLM2-135M's width with heads that TP2 divides, and few layers so that the runs are short.
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 4}
SHAPE |= {"num_hidden_layers": 8, "vocab_size": 4096}


def sharing(base: dict[str, object], folder: Path) -> None:
    table = []
    # DPO's ratio cannot pass 2, so drift matters more there, and its two sides take three turns.
    for task, per_step, micro_batch, turns in (("dpo", 2, 1, 3), ("grpo", 1, 8, 1)):
        flags = task_flags(task, random_rows(task, 2 * per_step, 1000, 16), per_step, folder, completion_tokens=16)
        flags |= base | {"micro_batch_size": micro_batch}
        seconds: dict[bool, list[float]] = {True: [], False: []}
        for share in (True, False) * turns:
            result = measure_ours(task, flags | {"share_prompts": share})
            print(f"{task}, sharing {share}: {result}", flush=True)
            seconds[share] += [line["step_time"] for line in result.lines]
        for name, statistic in (("mean", statistics.mean), ("fastest", min)):
            on, off = statistic(seconds[True]), statistic(seconds[False])
            table.append([task, name, on, off, off / on])
    print_table(["1,000-token prompts", "Step", "Shared, s", "Not shared, s", "Speed-up"], table)


def rows(base: dict[str, object], folder: Path) -> None:
    table = []
    for per_step in (4, 40):
        flags = task_flags("sft", random_rows("sft", 2 * per_step, 64, 128), per_step, folder)
        result = measure_ours("sft", flags | base | {"micro_batch_size": 2})
        table.append([per_step, result.seconds, result.gib])
    print_table(["SFT rows a step", "s", "GiB"], table)


def layouts(base: dict[str, object], folder: Path) -> None:
    flags = task_flags("sft", random_rows("sft", 2, 2048, 2048), 2, folder) | base
    table = [["one rank", measure_ours("sft", flags).gib]]
    for name, layout in {
        "TP2 + SP": {"tensor_model_parallel_size": 2, "sequence_parallel": True},
        "PP2": {"pipeline_model_parallel_size": 2, "global_batch_size": 1, "train_iters": 4},
        "CP2": {"context_parallel_size": 2},
    }.items():
        table.append([name, measure_ours("sft", flags | layout, ranks=2).gib])
    print_table(["4,096-token rows", "Peak GiB of the largest rank"], table)


def _loss_peak(tokens: int, vocabulary: int, width: int) -> int:
    from swift_megatron.ops.logprobs import Projection, token_logprobs

    # Logits of unit size: wider ones make denormal probabilities, which some CPUs multiply very slowly.
    hidden, weight = (torch.randn(count, width).mul_(width**-0.25).requires_grad_() for count in (tokens, vocabulary))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    logprobs, _ = token_logprobs(hidden, weight, torch.randint(vocabulary, (tokens,)), Projection(vocabulary))
    logprobs.sum().backward()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def loss(base: dict[str, object], folder: Path) -> None:
    tokens, vocabulary, width = 8000, 150_000, 256
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        used = pool.submit(_loss_peak, tokens, vocabulary, width).result() / 2**30
    full = tokens * vocabulary * 4 / 2**30
    print_table(["Loss and its gradients, GiB", "Full fp32 logits, GiB", "Share"], [[used, full, f"{used / full:.0%}"]])


def main() -> None:
    studies = {study.__name__: study for study in (sharing, rows, loss, layouts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=studies, default=list(studies))
    parser.add_argument("--model", help="without one, a small random model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        base = {"model": arguments.model or random_model(Path(name, "model"), **SHAPE), "torch_dtype": "float32"}
        for study in arguments.studies:
            studies[study](base, Path(name))


if __name__ == "__main__":
    main()
