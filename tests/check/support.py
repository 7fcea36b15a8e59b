"""Configs of published sizes, without tokenizers or weights, and `megatron check` as a function."""

import json
import re

from swift_megatron.check.plan import Plan
from swift_megatron.cli.command import parse_training_command
from swift_megatron.cli.main import main

GIB = 2**30
QWEN3_32B = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
# Few layers, so that a search is quick.
SHALLOW = QWEN3_32B | {"num_hidden_layers": 4}
SHALLOW_MOE = SHALLOW | {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 2048}


def config_folder(keys, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(keys))
    return folder


def plan_of(words, model, gpus=8, gpu_gib=80):
    config = parse_training_command([*words.split(), "--model", str(model)], needs_dataset=False).config
    return Plan.of(config, gpus, on_gpu=True, gpu_gib=gpu_gib)


def shown_by_check(words, model, capsys, status=0):
    """With single spaces between words."""
    assert main(["check", *words.split(), "--model", str(model)]) == status
    return re.sub(r" +", " ", "".join(capsys.readouterr()))


def suggestions(shown):
    """The flags of each row of the list of layouts."""
    rows = re.split(r"\n +(?=[A-Z]+\d)", shown.partition("Flags to change")[2])[1:]
    return [" ".join(row[row.index("--") :].split()) for row in rows]
