"""Time and peak memory of preparing generated rows: many short ones, long chats, or one huge row.

python benchmarks/data_preparation.py --rows 100000 1000000
python benchmarks/data_preparation.py --turns 20 200 2000 --megabytes 1.5 15
"""

import argparse
import itertools
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEXT = "owls hunt mice at night while most other birds sleep in tall old trees near the quiet river"
CHATS = 50


def write_rows(path: Path, count: int) -> None:
    chance, words = random.Random(0), TEXT.split()
    with path.open("w") as file:
        for index in range(count):
            query, response = (" ".join(chance.choices(words, k=chance.randint(2, 6))) for _ in range(2))
            turns = [{"role": "user", "content": f"{index}: {query}?"}, {"role": "assistant", "content": response}]
            file.write(json.dumps({"messages": turns}) + "\n")


def write_chats(path: Path, turns: int, ending: str) -> None:
    chance, words = random.Random(0), TEXT.split()
    with path.open("w") as file:
        for _ in range(CHATS):
            texts = [" ".join(chance.choices(words, k=5)) + ending for _ in range(turns)]
            chat = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
            file.write(json.dumps({"messages": chat}) + "\n")


def write_huge_row(path: Path, megabytes: float) -> None:
    """After a short row, so that one is left if it is dropped."""
    text = " ".join(random.Random(0).choices(TEXT.split(), k=int(megabytes * 250_000)))[: int(megabytes * 1e6)]
    path.write_text("".join(json.dumps({"query": "Go on.", "response": each}) + "\n" for each in ("No.", text)))


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def measure(model: str, dataset: str, processes: int, max_length: int, strategy: str) -> dict[str, float]:
    """One start, from the loaded tokenizer to the first batch. The peak is the largest process's."""
    from huggingface_hub import snapshot_download

    from swift_megatron.config import TrainConfig
    from swift_megatron.data.prepare import prepare_data
    from swift_megatron.data.stream import open_stream
    from swift_megatron.data.tokenize.tokenizer import load_tokenizer

    task, kind = ("pt", "text") if strategy == "split" else ("sft", "completion")
    flags = {"dataset_num_proc": processes, "load_from_cache_file": True, "truncation_strategy": strategy}
    config = TrainConfig(task=task, model=model, dataset=[dataset], **flags)
    patterns = ["tokenizer*", "config.json", "*.jinja"]
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)
    tokenizer = load_tokenizer(config, Path(folder))
    wall, cpu = time.perf_counter(), cpu_seconds()
    data = prepare_data(config, tokenizer, kind, max_length)
    open_stream(config, data).take(16)
    wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
    assert data.train is not None
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    mebibytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return {
        "rows": len(data.train),
        "tokens": int(data.train.lengths.sum()),
        "wall": wall,
        "cpu": cpu,
        "peak": mebibytes,
    }


def start(args: argparse.Namespace, dataset: Path, *flags: str) -> dict[str, float]:
    """A process for each start, so that each has its own peak. The cache lies beside the dataset."""
    command = [sys.executable, __file__, "--model", args.model, "--processes", str(args.processes), *flags]
    environment = os.environ | {"SWIFT_MEGATRON_CACHE": str(dataset.with_name("cache"))}
    return json.loads(subprocess.check_output([*command, "--measure", str(dataset)], env=environment).splitlines()[-1])


def many_rows(args: argparse.Namespace) -> None:
    print("| Rows | Tokens | Start | Wall s | CPU s | Peak MiB | Cache MiB |\n|---|---|---|---|---|---|---|")
    for count in args.rows:
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(dataset := Path(scratch, "rows.jsonl"), count)
            for name in ("first", "second"):
                run = start(args, dataset)
                size = sum(file.stat().st_size for file in Path(scratch, "cache").rglob("*")) / 2**20
                print(
                    f"| {run['rows']:,} | {run['tokens']:,} | {name} | {run['wall']:.1f} | {run['cpu']:.1f} "
                    f"| {run['peak']:.0f} | {size:.0f} |",
                    flush=True,
                )


def long_rows(args: argparse.Namespace) -> None:
    def show(name: str, dataset: Path, *flags: str) -> None:
        run = start(args, dataset, *flags)
        print(f"| {name} | {run['tokens']:,} | {run['cpu']:.2f} | {run['peak']:.0f} |", flush=True)

    print("| Data | Tokens kept | CPU s | Peak MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        dataset = Path(scratch, "rows.jsonl")
        for turns, ending in itertools.product(args.turns, ("", "\n")):
            write_chats(dataset, turns, ending)
            show(
                f"{CHATS} chats of {turns:,} turns{' that end in a newline' * bool(ending)}",
                dataset,
                "--max_length",
                "1000000",
            )
        for strategy, megabytes in itertools.product(("delete", "left", "split"), args.megabytes):
            write_huge_row(dataset, megabytes)
            show(f"A row of {megabytes:g} MB, `{strategy}`", dataset, "--max_length", "512", "--strategy", strategy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--turns", type=int, nargs="+", default=[], help="measure long chats instead of many rows")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[], help="measure a huge row instead")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--max_length", type=int, default=2048, help=argparse.SUPPRESS)
    parser.add_argument("--strategy", default="delete", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.model, args.measure, args.processes, args.max_length, args.strategy)))
    elif args.turns or args.megabytes:
        long_rows(args)
    else:
        many_rows(args)


if __name__ == "__main__":
    main()
