"""Right advice, quickly."""

from pathlib import Path

import pytest
import torch
import yaml

from swift_megatron.config import TrainConfig, parse_train_args
from swift_megatron.errors import ConfigError

COMMON = ["--model", "m", "--dataset", "d.jsonl"]
GRPO = [*COMMON, "--rlhf_type", "grpo", "--reward_funcs", "format"]


@pytest.mark.parametrize(
    ("flags", "theirs"),
    [
        ("", None),
        ("--advantage_estimator rloo", "--scale_rewards none --kl_in_reward true"),
        ("--advantage_estimator reinforce_plus_plus", "--scale_rewards batch --kl_in_reward true"),
        ("--advantage_estimator rloo --beta 0", "--scale_rewards none"),
        ("--advantage_estimator rloo --scale_rewards group", "--kl_in_reward true"),
        ("--advantage_estimator rloo --scale_rewards group --kl_in_reward false", None),
    ],
)
def test_a_default_that_ms_swift_would_choose_otherwise_gets_a_note(flags, theirs):
    parsed = parse_train_args("rlhf", [*GRPO, *flags.split()])
    assert (parsed.config.scale_rewards, parsed.config.kl_in_reward) == ("group", False)
    assert [f"ms-swift 4.6 defaults to {theirs}," in note for note in parsed.notes] == [True] * bool(theirs)


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("load_best_model_at_end", "--metric_for_best_model keeps the best"),
        ("eval_strategy", "The nearest here is --eval_steps"),
        ("deepspeed", "--use_distributed_optimizer"),
        ("neftune_noise_alpha", "See --help"),
        ("include_tokens_per_second", "See --help"),
        ("dataloader_drop_last", "See --help"),
        ("save_total_limt", "Did you mean --save_total_limit?"),
        ("tensor_parallel_size", "Did you mean --tensor_model_parallel_size?"),
    ],
)
def test_an_unknown_flag_is_pointed_to_a_related_one_or_to_none(flag, advice):
    with pytest.raises(ConfigError, match=advice):
        parse_train_args("sft", [*COMMON, f"--{flag}", "true"])


@pytest.mark.parametrize(
    ("name", "given", "resolved"),
    [
        ("report_to", ["none"], []),
        ("report_to", "none", []),
        ("report_to", "wandb", ["wandb"]),
        ("torch_dtype", "bf16", "bfloat16"),
        ("torch_dtype", torch.bfloat16, "bfloat16"),
        ("torch_dtype", "auto", None),
        ("scale_rewards", False, "none"),
        ("dataset", Path("a.jsonl"), ["a.jsonl"]),
        ("output_dir", Path("out"), "out"),
    ],
)
def test_python_may_give_what_the_command_line_may(name, given, resolved):
    assert getattr(TrainConfig(task="grpo", model="m", reward_funcs=["format"], **{name: given}), name) == resolved


def test_a_best_metric_that_the_task_never_has_is_refused_with_the_flags():
    with pytest.raises(ConfigError, match="eval_los is not evaluated. Did you mean loss"):
        parse_train_args("sft", [*COMMON, "--val_dataset", "v.jsonl", "--metric_for_best_model", "eval_los"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr: " + "[" * 100_000 + "]" * 100_000, "nested more than"),
        ("lr: " + "{a: " * 100_000, "nested more than"),
        ("- " * 100_000 + "a", "nested more than"),
        ("lr: " + "1:" * 100_000 + "1", "too long"),
    ],
    ids=["lists", "maps", "blocks", "base 60"],
)
def test_a_costly_yaml_file_is_refused_after_a_few_tokens(tmp_path, monkeypatch, text, cause):
    tokens, scan = [], yaml.scan
    monkeypatch.setattr(yaml, "scan", lambda text: (tokens.append(token) or token for token in scan(text)))
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        parse_train_args("sft", [str(tmp_path / "run.yaml")])
    assert len(tokens) < 200
