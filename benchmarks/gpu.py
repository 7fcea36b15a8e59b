"""What one card can show: versions, parity with the CPU, and speed beside TRL.

It downloads and installs nothing. Each part runs even if an earlier one failed, and the exit status tells of any.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.measure import ROOT, Measurement, measure_ours, measure_trl, print_table
from benchmarks.workloads import ONLINE, SHAPE_1_5B, random_model, random_rows, task_flags
from swift_megatron.models.flops import peak_flops
from swift_megatron.utils.background import in_background
from tests.support.cards import ONLY_CARDS

TASKS = ("sft", "dpo", "kto", "grpo")
PACKAGES = ("torch", "triton", "megatron-core", "transformers", "trl", "transformer-engine", "vllm")
_VISION = ("qwen3_vl", "gemma3")
# Each rank on a card compiles its kernels, so `pytest -m gpu` as a whole would take too long.
PARITY_TESTS = (
    "tests/cuda/test_training.py",
    "tests/cuda/test_transformer_engine.py",
    "tests/ops",
    "tests/engine/test_adam_offload.py",
    "tests/engine/test_muon.py",
    "tests/trainers/gkd/test_against_trl.py",
    *(f"tests/vision/test_families.py::test_the_cuda_branch_in_fp32_equals_a_cpu[{name}]" for name in _VISION),
    "tests/rollout/built_in/test_built_in_on_cuda.py::test_graphs_sample_what_a_cpu_samples",
    *(f"tests/families/test_first_class.py::test_cuda[{name}]" for name in ("qwen3_5_text", "deepseek_v3", "gpt_oss")),
    "tests/families/test_hosted.py::test_the_cuda_branch_equals_transformers[gemma2-pp]",
)
GOAL_MFU, GOAL_SPEED_UP = 0.45, 1.5
HEADER = ["Task", "Tokens/s", "MFU", "GiB", "TRL tokens/s", "TRL MFU", "TRL GiB", "Speed-up"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=("parity", "speed"), default=["parity", "speed"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--rows", type=int, default=64, help="rows a step; GRPO takes a quarter, 8 times each")
    parser.add_argument("--tokens", type=int, default=16384, help="our token budget for a micro-batch")
    parser.add_argument("--trl_size", type=int, default=16, help="TRL's micro-batch; twice that for GRPO")
    return parser.parse_args()


def print_machine() -> None:
    card = torch.cuda.get_device_properties(0)
    print(f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}")
    installed = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    versions = [f"{name} {installed.get(name, 'absent')}" for name in PACKAGES]
    print(", ".join([f"Python {platform.python_version()}", *versions]), end="\n\n", flush=True)


def check_parity() -> bool:
    """On real cards only."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-rs", *PARITY_TESTS]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(min(8, os.cpu_count() or 1))]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {ONLY_CARDS: "1"}).returncode == 0


def table_row(task: str, ours: Measurement, trl: Measurement, peak: float | None) -> list[object]:
    """Both sides are credited with the same tokens and the same necessary FLOPs: those of our fastest step."""
    fastest = min(ours.lines, key=lambda line: line["step_time"])
    cells: list[object] = [task]
    for side in (ours, trl):
        share = ours.seconds / side.seconds
        mfu = f"{fastest['flops_per_second'] * share / peak:.1%}" if peak else "unknown"
        cells += [f"{fastest['tokens_per_second'] * share:,.0f}", mfu, side.gib]
    return [*cells, trl.seconds / ours.seconds]


def compare_speed(model: str, arguments: argparse.Namespace, folder: Path, peak: float | None) -> bool:
    """Three timed bf16 steps a side, on rows of 256 + 256 tokens. GRPO samples 64 tokens."""
    table = []
    for task in arguments.tasks:
        count, size = (
            (arguments.rows // 4, 2 * arguments.trl_size) if task in ONLINE else (arguments.rows, arguments.trl_size)
        )
        flags = task_flags(task, 3 * random_rows(task, count, 256, 256), count, folder)
        flags |= {"model": model, "torch_dtype": "bfloat16"}
        sampler = {"sampler_max_sequences": flags["global_batch_size"]} if task in ONLINE else {}
        try:
            ours = measure_ours(task, flags | sampler | {"max_tokens_per_microbatch": arguments.tokens})
            print(f"{task}: ours: {ours}", flush=True)
            trl = measure_trl(task, flags | {"micro_batch_size": size})
            print(f"{task}: TRL: {trl}", flush=True)
        except RuntimeError as error:
            print(f"{task}: {error}", flush=True)
        else:
            table.append(table_row(task, ours, trl, peak))
            print(dict(zip(HEADER, table[-1], strict=True)), flush=True)
    print_table(HEADER, table)
    print("TRL keeps its defaults, so it recomputes whole layers. We recompute only norms and SwiGLU.")
    print(f"The goals on one H100 are {GOAL_MFU:.0%} MFU for SFT, and {GOAL_SPEED_UP}x TRL on every task.")
    return len(table) == len(arguments.tasks)


def main() -> None:
    arguments, start = parse_arguments(), time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here. `make test` runs the CUDA branch in an emulator, which proves less.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    print_machine()
    passed = {}
    with tempfile.TemporaryDirectory() as name:
        # The host makes the model while the card is busy with the tests.
        building = partial(random_model, Path(name, "model"), **SHAPE_1_5B)
        model = in_background(building) if "speed" in arguments.parts else None
        if "parity" in arguments.parts:
            passed["Parity with the CPU"] = check_parity()
        if model:
            peak = peak_flops(torch.cuda.get_device_name())
            passed["The runs beside TRL"] = compare_speed(model.result(), arguments, Path(name), peak)
    for part, succeeded in passed.items():
        print(f"{part}: {'passed' if succeeded else 'FAILED'}")
    print(f"It all took {time.monotonic() - start:.0f} s.")
    sys.exit(0 if all(passed.values()) else 1)


if __name__ == "__main__":
    main()
