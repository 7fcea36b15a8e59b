"""`megatron check`'s peak beside the peak resident memory of the fullest rank, in real runs of two steps on a CPU."""

import argparse
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.measure import ROOT, print_table
from benchmarks.memory_cases import BASELINE, FRESH, IMAGE_EDGE, MODELS, STUDIED, Case, save_model
from benchmarks.workloads import ONLINE, random_rows
from swift_megatron.config.wording import as_typed

STEPS, TOLERANCE = 2, 0.15
CASES = STUDIED | FRESH


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--keep", type=Path, help="a folder for models and runs; those already in it are used again")
    return parser.parse_args()


def save_models(names: list[str], folder: Path) -> None:
    for name in names:
        save_model(name, folder / name)


def write_command(case: Case, folder: Path, models: Path) -> list[str]:
    """Writes the rows and the flags, and returns the words behind `megatron`."""
    replicas = case.ranks
    for kind in ("tensor_model", "pipeline_model", "context"):
        replicas //= case.flags.get(f"{kind}_parallel_size", 1)
    batch = case.rows * case.micro_batches * replicas
    rows = random_rows("sft" if case.task == "gkd" else case.task, STEPS * batch, case.prompt, case.answer)
    folder.mkdir(parents=True, exist_ok=True)
    for index, row in enumerate(rows if MODELS[case.model][0] == "idefics3" else ()):
        row["images"] = [str(folder / f"{index}.jpg")]
        colours = Image.frombytes("RGB", (6, 6), random.Random(index).randbytes(108))
        colours.resize((IMAGE_EDGE, IMAGE_EDGE)).save(row["images"][0])
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags: dict[str, Any] = {"model": str(models / case.model), "dataset": [str(folder / "rows.jsonl")], "lr": 1e-6}
    flags |= {"torch_dtype": case.dtype, "micro_batch_size": case.rows, "global_batch_size": batch}
    flags |= {"train_iters": STEPS, "logging_steps": 1, "save_strategy": "no", "report_to": []}
    flags |= {"output_dir": str(folder / "run"), "add_version": False}
    flags |= {} if case.task == "sft" else {"rlhf_type": case.task}
    if case.task in ONLINE:
        flags |= {"external_plugins": [str(ROOT / "benchmarks/rewards.py")], "reward_funcs": ["digit_share"]}
        flags |= {"num_generations": 4} if case.task == "grpo" else {"num_ppo_epochs": 1}
    if case.task in (*ONLINE, "gkd"):
        flags |= {"max_completion_length": case.answer}
    if case.task == "gkd":
        flags |= {"teacher_model": flags["model"]}
    (folder / "flags.json").write_text(json.dumps(flags | case.flags))
    return ["sft" if case.task == "sft" else "rlhf", str(folder / "flags.json")]


def megatron(words: list[str], ranks: int) -> str:
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | ({"NPROC_PER_NODE": str(ranks)} if ranks > 1 else {})
    command = [sys.executable, "-m", "swift_megatron", *words]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-3000:]}")
    return result.stdout


def compare(case: Case, folder: Path, models: Path) -> tuple[dict[str, float], float]:
    """In GiB: the rows of `check`'s table for the fullest stage, and the peak that the run logs."""
    words, log = write_command(case, folder, models), folder / "run/logging.jsonl"
    if not log.exists():
        megatron(words, case.ranks)
    measured = max(json.loads(line).get("memory(GiB)", 0) for line in log.read_text().splitlines())
    shown = megatron(["check", *words], case.ranks).partition("Memory of each rank")[2]
    rows = re.findall(r"^ +([A-Z][a-z ]*[a-z])((?: +\d+\.\d\d)+) *$", shown, re.MULTILINE)
    table = {title: list(map(float, sizes.split())) for title, sizes in rows}
    stage = table["Peak"].index(max(table["Peak"]))
    return {title: sizes[stage] for title, sizes in table.items()}, measured


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)).resolve()
        models = folder / "models"
        needed = {BASELINE.model, *(CASES[name].model for name in arguments.cases)}
        if missing := sorted(name for name in needed if not (models / name).exists()):
            # Linux starts a child's peak at its parent's, so this process must stay small.
            maker = multiprocessing.get_context("spawn").Process(target=save_models, args=(missing, models))
            maker.start()
            maker.join()
        bare, baseline = compare(BASELINE, folder / "baseline", models)
        print(f"A run of a tiny model peaks at {baseline:.2f} GiB.", flush=True)
        table: list[list[object]] = []
        errors = []
        for name in arguments.cases:
            case = CASES[name]
            planned, measured = compare(case, folder / name, models)
            errors.append(planned["Peak"] / measured - 1)
            net = (planned["Peak"] - bare["Peak"]) / (measured - baseline) - 1
            flags = " ".join(f"--{flag} {as_typed(value)}" for flag, value in case.flags.items())
            share = (planned["Activations"] + planned.get("Images in the tower", 0)) / planned["Peak"]
            run = [name + " (fresh)" * (name in FRESH), case.task, MODELS[case.model][0], case.dtype, case.ranks, flags]
            table.append([*run, f"{share:.0%}", planned["Peak"], measured, f"{errors[-1]:+.0%}", f"{net:+.0%}"])
            print(name, *table[-1][-5:], file=sys.stderr, flush=True)
    header = ["Case", "Task", "Family", "Dtype", "Ranks", "Flags", "Activations"]
    print_table([*header, "Planned GiB", "Measured GiB", "Error", "Without baseline"], table)
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
