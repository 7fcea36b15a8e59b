import importlib
import json
import math
from pathlib import Path

import pytest

from swift_megatron.config.command_line.arguments import read_arguments
from swift_megatron.config.command_line.parsing import parse_arguments
from swift_megatron.config.tasks import ONLINE
from swift_megatron.inference.chat_flags import CHAT_FLAGS
from swift_megatron.inference.eval_flags import EVAL_FLAGS
from swift_megatron.parallel.layout import Layout
from tests.examples.commands import ROOT, page_commands, run_in_root, script_commands
from tests.support.ranks import run_ranks

SCRIPTS = sorted(path.relative_to(ROOT) for path in (ROOT / "examples").rglob("*.sh"))
PAGES = [Path("README.md"), *sorted(path.relative_to(ROOT) for path in (ROOT / "docs").glob("*.md"))]
LAPTOP = [script for script in SCRIPTS if "SmolLM2" in (ROOT / script).read_text()]
# One of each kind runs with the quick tests.
QUICK = {"examples/recipes/laptop_ppo.sh", "examples/grpo/laptop.sh", "examples/lora/laptop.sh"}

# In place of the hub datasets that the scripts for several GPUs name.
LOCAL_ROWS = {"sft": "data/sft", "dpo": "data/pairs", "kto": "data/labelled"}
LOCAL_ROWS |= dict.fromkeys(("grpo", "ppo"), "grpo/capitals")


def parse(ranks, words):
    if "--help" in words:
        return
    if words[0] in ("report", "export", "models"):
        importlib.import_module(f"swift_megatron.cli.{words[0]}").build_parser().parse_args(words[1:])
        return
    if words[0] in ("eval", "infer"):
        # The models and runs that they name are not here.
        flags = words[1:] if words[1].startswith("--") else words[2:]
        {"eval": EVAL_FLAGS, "infer": CHAT_FLAGS}[words[0]].checked(read_arguments(flags))
        return
    needs_dataset = words[0] != "check"
    if words[0] in ("check", "verify"):
        _, words = importlib.import_module(f"swift_megatron.cli.{words[0]}").build_parser().parse_known_args(words[1:])
        words = words[next(index for index, word in enumerate(words) if word in ("pt", "sft", "rlhf")) :]
        ranks = None
    config = parse_arguments(words[0], read_arguments(words[1:]), needs_dataset=needs_dataset).config
    if ranks:
        assert Layout.of(config, ranks).dp >= 1


@pytest.mark.parametrize("script", SCRIPTS, ids=str)
def test_every_script_is_accepted(script):
    commands = script_commands(script, NODE_RANK=0, MASTER_ADDR="127.0.0.1")
    assert commands
    for command in commands:
        parse(*command)


def test_every_command_in_the_docs_is_accepted():
    commands = [(page, command) for page in PAGES for command in page_commands(ROOT / page)]
    assert len(commands) > 10
    for page, command in commands:
        print(page, command)
        parse(*command)


@pytest.mark.parametrize(
    "script",
    [pytest.param(script, marks=() if str(script) in QUICK else pytest.mark.slow) for script in LAPTOP],
    ids=str,
)
@pytest.mark.medium
def test_laptop_scripts_train_a_tiny_model(script, tiny_model, tmp_path):
    # A recipe's stages find each other through OUT.
    folder = [] if script.parent.name == "recipes" else ["--output_dir", tmp_path]
    flags = ["--train_iters", 2, "--num_train_epochs", "none", "--eval_iters", 1, "--report_to", "none", *folder]
    variables = {"MODEL": tiny_model(num_hidden_layers=2), "OUT": tmp_path}
    variables["TEACHER"] = tiny_model("llama", 1, num_hidden_layers=2)
    if script.name == "multi_gpu.sh":
        task = script.parent.name
        variables["MODEL"] = tiny_model(
            num_hidden_layers=2, hidden_size=48, num_attention_heads=6, num_key_value_heads=3
        )
        variables["DATASET"] = f"examples/{LOCAL_ROWS[task]}.jsonl"
        flags += ["--global_batch_size", 16, *(["--max_completion_length", 4] if task in ONLINE else [])]
    commands = script_commands(script, *flags, **variables)
    for ranks, words in commands:
        assert run_ranks(ranks, run_in_root, words) == [0] * ranks
    logs = list(tmp_path.rglob("logging.jsonl"))
    assert len(logs) == len(commands)
    for log in logs:
        last = json.loads(log.read_text().splitlines()[-1])
        assert last["step"] == 2
        assert math.isfinite(last["loss"])
        assert (log.parent / "checkpoint-2").is_dir()
