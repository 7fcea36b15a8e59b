"""Plans from a config.json and `--max_length`, and what each figure is for."""

import re
import subprocess
import sys

import pytest

from tests.check.support import SHALLOW, config_folder, plan_of, shown_by_check
from tests.support.models import write_rows
from tests.support.tokenizer import tiny_tokenizer


@pytest.fixture
def model(tmp_path):
    return config_folder(SHALLOW, tmp_path / "model")


def peak(shown):
    return re.search(r"Peak ([\d.,]+)", shown)[1]


@pytest.mark.parametrize(
    ("task", "tokens"),
    [
        ("pt", 1000),
        ("sft --packing true --packing_length 3000", 3000),
        ("sft --task_type seq_cls --num_labels 3", 1000),
        ("rlhf --rlhf_type dpo --ref_model {model}", 2000),
        ("rlhf --rlhf_type kto --micro_batch_size 2", 2000),
        ("rlhf --rlhf_type rm", 2000),
        ("rlhf --rlhf_type grpo --reward_funcs accuracy --max_completion_length 24", 1024),
        ("rlhf --rlhf_type ppo --reward_model {scorer} --max_completion_length 24", 1024),
        ("rlhf --rlhf_type gkd --teacher_model {model} --max_completion_length 24", 1024),
    ],
)
def test_every_objective_is_planned_from_configs_alone(task, tokens, model, tmp_path, capsys):
    scorer = SHALLOW | {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "score"}}
    command = task.format(model=model, scorer=config_folder(scorer, tmp_path / "scorer"))
    shown = shown_by_check(f"--gpus 1 {command} --max_length 1000", model, capsys)
    assert "This is for rows at the limit (--max_length 1000" in shown and f"of up to {tokens:,} tokens" in shown
    assert ("Reward models" in shown, "Teacher 6" in shown) == ("ppo" in task, "gkd" in task)
    assert "step(s)" not in shown


def test_it_needs_either_data_or_a_length(model, capsys):
    assert "or give --max_length" in shown_by_check("sft", model, capsys, 2)
    assert "7 step(s)" in shown_by_check("sft --max_length 8 --train_iters 7", model, capsys)


def test_a_plan_with_data_gives_both_figures_and_says_which_is_which(model, tmp_path, capsys):
    command = "--gpus 8 pt --max_length 4000"
    at_limit = peak(shown_by_check(command, model, capsys))
    tiny_tokenizer().save_pretrained(model)

    def shown(length, flags=""):
        rows = write_rows(tmp_path / "rows.jsonl", [{"text": "1" * (length - 1)}, {"text": "2"}])
        return shown_by_check(f"{command} --dataset {rows} {flags}", model, capsys)

    short = shown(100)
    assert "This is for the longest row (100 tokens)" in short and float(peak(short)) < float(at_limit)
    assert f"For rows at the limit of 4,000 tokens (--max_length) the peak would be {at_limit} GiB" in short
    assert peak(shown(4000)) == at_limit
    assert "the longest of the first 2 rows (100 tokens)" in shown(100, "--streaming true --train_iters 1")


def test_an_adapter_and_a_tower_need_no_tokenizer_either(tmp_path):
    keys = {"model_type": "idefics3", "text_config": SHALLOW | {"model_type": "llama"}}
    model = config_folder(keys, tmp_path / "model")
    text, seeing = (plan_of(f"sft --max_length 8 {flags}", model).memory for flags in ("", "--freeze_vit false"))
    assert text.parameters("vit") == (0, 0) and seeing.parameters("vit")[1] > 10**7
    assert 0 < plan_of("sft --max_length 8 --tuner_type lora", model).memory.parameters()[1] < 10**7


@pytest.mark.medium
def test_a_plan_with_vllm_and_tools_imports_no_torch(model):
    words = "check --gpus 8 --gpu_memory 80 rlhf --rlhf_type grpo --reward_funcs format --use_vllm true"
    words += f" --multi_turn_scheduler math_tip_trick --global_batch_size 64 --max_length 512 --model {model}"
    script = f"import sys; from swift_megatron.cli.main import main; main({words.split()}); "
    script += "print({'torch', 'megatron'} & sys.modules.keys())"
    shown = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "vLLM's weights" in shown and "episodes that grow to 1,024" in shown and shown.endswith("set()\n")
