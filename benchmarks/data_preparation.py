"""Time and peak memory of preparing generated rows, and of starting again from the cache.

python benchmarks/data_preparation.py --rows 100000 1000000
"""

import argparse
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


def write_rows(path: Path, count: int) -> None:
    chance, words = random.Random(0), TEXT.split()
    with path.open("w") as file:
        for index in range(count):
            query, response = (" ".join(chance.choices(words, k=chance.randint(2, 6))) for _ in range(2))
            turns = [{"role": "user", "content": f"{index}: {query}?"}, {"role": "assistant", "content": response}]
            file.write(json.dumps({"messages": turns}) + "\n")


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def measure(model: str, dataset: str, processes: int) -> dict[str, float]:
    """One start, from the loaded tokenizer to the first batch. The peak is the largest process's."""
    from huggingface_hub import snapshot_download

    from swift_megatron.config import TrainConfig
    from swift_megatron.data.prepare import prepare_data
    from swift_megatron.data.stream import open_stream
    from swift_megatron.data.tokenizer import load_tokenizer

    config = TrainConfig(
        task="sft", model=model, dataset=[dataset], dataset_num_proc=processes, load_from_cache_file=True
    )
    patterns = ["tokenizer*", "config.json", "*.jinja"]
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)
    tokenizer = load_tokenizer(config, Path(folder))
    wall, cpu = time.perf_counter(), cpu_seconds()
    data = prepare_data(config, tokenizer, "completion", 2048)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.model, args.measure, args.processes)))
        return
    print("| Rows | Tokens | Start | Wall s | CPU s | Peak MiB | Cache MiB |\n|---|---|---|---|---|---|---|")
    for count in args.rows:
        with tempfile.TemporaryDirectory() as scratch:
            dataset, cache = Path(scratch, "rows.jsonl"), Path(scratch, "cache")
            write_rows(dataset, count)
            command = [sys.executable, __file__, "--model", args.model, "--processes", str(args.processes)]
            for start in ("first", "second"):
                # A process for each start, so that each has its own peak.
                output = subprocess.check_output(
                    [*command, "--measure", str(dataset)], env=os.environ | {"SWIFT_MEGATRON_CACHE": str(cache)}
                )
                run = json.loads(output.splitlines()[-1])
                size = sum(file.stat().st_size for file in cache.rglob("*")) / 2**20
                print(
                    f"| {run['rows']:,} | {run['tokens']:,} | {start} | {run['wall']:.1f} | {run['cpu']:.1f} "
                    f"| {run['peak']:.0f} | {size:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
