"""Step time and peak memory of DPO and GRPO on images, in this package and in TRL.

Both sides train the text model alone, and cut each image into the same tiles. No image comes twice, so nothing that
is kept from one step helps in another. On a CPU the model is SmolVLM-256M; on a GPU, random weights in its shape.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from benchmarks.measure import measure_ours, measure_trl, print_table
from benchmarks.workloads import Row, task_flags

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPU = torch.cuda.is_available()
TILE = 512
_QUESTION = "Describe this picture in as much detail as you can."
_WORDS = ("the", "red", "blue", "green", "light", "dark", "patch", "edge", "left", "right", "above", "below", "is")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="random" if GPU else MODEL, help="an Idefics3 model, or `random`")
    parser.add_argument("--tasks", nargs="+", choices=("dpo", "grpo"), default=["dpo", "grpo"])
    parser.add_argument("--dtype", default="bfloat16" if GPU else "float32")
    parser.add_argument("--rows", type=int, default=32 if GPU else 4, help="pairs a step; GRPO takes a quarter x 8")
    parser.add_argument("--steps", type=int, default=4 if GPU else 2, help="timed steps, after one to warm up")
    parser.add_argument("--tiles", type=int, default=4 if GPU else 1, help="along an edge; the model's own is 4")
    parser.add_argument("--answer_tokens", type=int, default=32, help="words of a pair's answer, or tokens to sample")
    parser.add_argument("--tokens", type=int, default=16384 if GPU else 600, help="our budget for a micro-batch")
    parser.add_argument("--trl_sizes", type=int, nargs="+", default=[2, 8] if GPU else [1, 4], help="x 2 for GRPO")
    return parser.parse_args()


def random_smolvlm(folder: Path) -> str:
    """With a tokenizer of single bytes, so that nothing is downloaded."""
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    from tests.vision.families.idefics3 import save

    text = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49280}
    config = save(folder, **text, num_attention_heads=9, num_key_value_heads=3, max_position_embeddings=8192)
    tower = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    config.vision_config.update(tower | {"image_size": TILE, "patch_size": 16})
    config.scale_factor = 4
    sizes = {"size": {"longest_edge": 4 * TILE}, "max_image_size": {"longest_edge": TILE}}
    for name, changes in (("preprocessor_config.json", sizes), ("processor_config.json", {"image_seq_len": 64})):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    # Our sampler never draws an id that the tokenizer lacks, and TRL's would.
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"[{index}]" for index in range(len(tokenizer), text["vocab_size"])])
    tokenizer.save_pretrained(folder)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def image_rows(task: str, count: int, arguments: argparse.Namespace, folder: Path) -> list[Row]:
    """Each has a JPEG of its own, of blurred colours."""
    rng, edge, rows = random.Random(task), arguments.tiles * TILE, []
    for index in range(count):
        path = folder / f"{task}-{index}.jpg"
        Image.frombytes("RGB", (6, 6), rng.randbytes(108)).resize((edge, edge)).save(path)
        row: Row = {"prompt": [{"role": "user", "content": _QUESTION}], "images": [str(path)]}
        for side in ("chosen", "rejected") if task == "dpo" else ():
            row[side] = [{"role": "assistant", "content": " ".join(rng.choices(_WORDS, k=arguments.answer_tokens))}]
        rows.append(row)
    return rows


def compare(task: str, model: str, arguments: argparse.Namespace, folder: Path) -> list[list[object]]:
    """A row of the table for each of TRL's micro-batch sizes. Our run lies between those."""
    count = arguments.rows if task == "dpo" else max(1, arguments.rows // 4)
    rows = image_rows(task, count * (1 + arguments.steps), arguments, folder)
    flags: dict[str, Any] = task_flags(task, rows[count:], count, folder, arguments.answer_tokens, warm_up=rows[:count])
    flags |= {"model": model, "torch_dtype": arguments.dtype, "max_pixels": (arguments.tiles * TILE) ** 2}
    flags |= {"freeze_vit": True, "freeze_aligner": True}
    own = {"max_tokens_per_microbatch": arguments.tokens}
    own |= {"sampler_max_sequences": flags["global_batch_size"]} if task == "grpo" else {}
    peers = {}
    for size in (each * (2 if task == "grpo" else 1) for each in arguments.trl_sizes):
        # TRL recomputes by default, which is slower.
        peers[size] = measure_trl(task, flags | {"micro_batch_size": size, "gradient_checkpointing": False})
        print(f"{task}: TRL, micro-batch {size}: {peers[size]}", flush=True)
        if len(peers) == 1:
            ours = measure_ours(task, flags | own)
            print(f"{task}: ours: {ours}", flush=True)
    return [
        [task, ours.seconds, ours.gib, size, each.seconds, each.gib, each.seconds / ours.seconds]
        for size, each in peers.items()
    ]


def main() -> None:
    arguments = parse_arguments()
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, {torch.get_num_threads()} threads, {arguments.dtype}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = random_smolvlm(folder / "model") if arguments.model == "random" else arguments.model
        table = [row for task in arguments.tasks for row in compare(task, model, arguments, folder)]
    print_table(["Task", "Our s", "Our GiB", "TRL's micro-batch", "TRL s", "TRL GiB", "Speed-up"], table)


if __name__ == "__main__":
    main()
