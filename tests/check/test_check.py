import re
import subprocess
import sys

import pytest
import torch
import transformers

from swift_megatron.cli.main import main
from tests.check.support import suggestions
from tests.support.models import make_rows, write_rows
from tests.support.tokenizer import tiny_tokenizer

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """A config and a tokenizer, without weights."""
    folder = tmp_path_factory.mktemp("large")
    transformers.LlamaConfig(dtype=torch.bfloat16, **LLAMA_70B).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def check(large_model, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(words, rows, status=0):
        assert main(["check", *words.split(), "--model", str(large_model), "--dataset", str(rows)]) == status
        assert not (tmp_path / "megatron_output").exists()
        return "".join(capsys.readouterr())

    return run


def test_it_shows_rows_labels_steps_and_the_trained_tokens_as_plain_text(check, tmp_path):
    first = {"prompt": "[bold]q[/x]\x1b[2J", "completion": "[red]yes", "label": False}
    rows = [first, {"prompt": "q", "completion": "a", "label": "maybe"}, *make_rows("kto", 20)]
    shown = check(
        "rlhf --rlhf_type kto --dataset_shuffle false --num_train_epochs 2", write_rows(tmp_path / "r.jsonl", rows)
    )
    assert "kept 21 of 22 rows" in shown and "line 2" in shown
    assert "13 desirable, 8 undesirable" in shown and "--desirable_weight from" in shown
    assert "[bold]q[/x]\\x1b[2J" in shown and "\x1b" not in shown
    assert re.search(r"undesirable +<<\[red\]yes<\|im_end\|>", shown)
    assert sum(map(int, re.findall(r"\d+-\d+ +(\d+)", shown))) == 21
    assert "3 step(s) of 16 rows" in shown
    assert "70,553,706,496 parameters, all trained" in shown


@pytest.mark.parametrize("task", ["sft", "dpo", "orpo", "simpo", "cpo", "rm", "grpo", "ppo"])
def test_only_tasks_with_a_reference_pay_for_one(task, check, dataset):
    command = "sft" if task == "sft" else f"rlhf --rlhf_type {task}"
    shown = check(command + " --reward_funcs format" * (task in ("grpo", "ppo")), dataset(task))
    assert re.search(r"Reference +([\d.]+)", shown)[1] == ("131.42" if task in ("dpo", "grpo", "ppo") else "0.00")


@pytest.mark.medium
def test_suggested_flags_give_a_layout_that_fits(check, dataset):
    command = "--gpus 32 --gpu_memory 80 sft --global_batch_size 32"
    shown = check(command, dataset("sft"))
    assert "32 x GPU, DP32" in shown and "does not fit in 80 GiB" in shown
    assert len(suggestions(shown)) == 5
    flags = suggestions(shown)[0]
    assert "This fits in 80 GiB" in check(f"{command} {flags}", dataset("sft"))


def test_nothing_fits_one_small_gpu(check, dataset):
    assert "None, even with recompute" in check("sft --gpu_memory 24", dataset("sft"))


def test_the_ranks_come_from_the_environment_or_the_layout(check, dataset, monkeypatch):
    assert "8 x CPU, TP4 + PP2" in check(
        "sft --tensor_model_parallel_size 4 --pipeline_model_parallel_size 2", dataset("sft")
    )
    monkeypatch.setenv("NPROC_PER_NODE", "4")
    monkeypatch.setenv("NNODES", "2")
    assert "8 x CPU, TP4 + DP2" in check("megatron sft --tensor_model_parallel_size 4", dataset("sft"))


def test_a_layout_that_cannot_work_exits_2_after_listing_those_that_can(check, dataset):
    shown = check("sft --tensor_model_parallel_size 16 --gpus 32 --gpu_memory 80", dataset("sft"), status=2)
    assert "Flags to change" in shown and "error: --tensor_model_parallel_size 16 does not divide" in shown


def test_a_stream_is_planned_from_its_first_rows(check, dataset):
    assert "7 step(s) of 16 rows" in check("sft --streaming true --train_iters 7", dataset("sft"))


def test_a_reward_that_lacks_its_column_is_refused(check, dataset):
    assert "needs a `solution` column" in check("rlhf --rlhf_type grpo --reward_funcs accuracy", dataset("grpo"), 2)


def test_it_imports_neither_torch_nor_megatron_and_answers_the_same(large_model, dataset, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    words = ["check", "rlhf", "--rlhf_type", "ppo", "--reward_funcs", "format", "--gpus", "64", "--gpu_memory", "80"]
    words += ["--model", str(large_model), "--dataset", str(dataset("ppo")), "--global_batch_size", "64"]
    words += ["--load_from_cache_file", "false"]
    script = f"import sys; from swift_megatron.cli.main import main; main({words}); "
    script += "print({'torch', 'megatron'} & sys.modules.keys())"
    alone = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert main(words) == 0
    assert alone.stdout == capsys.readouterr().out + "set()\n"
    assert "PyTorch" not in alone.stderr
