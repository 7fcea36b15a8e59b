import pytest

from swift_megatron.config.command_line.parsing import parse_train_args
from swift_megatron.errors import ConfigError

GENERATE = "--predict_with_generate true"


def parse(line):
    command, *words = line.split()
    return parse_train_args(command, ["--model", "m", "--dataset", "d", "--val_dataset", "v", *words])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"rlhf --rlhf_type rm {GENERATE}", "gives scores, and cannot generate text"),
        (f"rlhf --rlhf_type rm {GENERATE} --reward_funcs accuracy", "gives scores, and cannot generate text"),
        (f"sft --num_labels 2 {GENERATE}", "gives scores, and cannot generate text"),
        (f"pt {GENERATE}", "no prompt to generate from"),
        ("rlhf --reward_funcs accuracy", "it is a flag of grpo, ppo. Remove it, or add --predict_with_generate true"),
        ("rlhf --rlhf_type gkd --reward_funcs accuracy", "add --predict_with_generate true"),
        (f"sft {GENERATE} --eval_temperature 0 --num_generations_eval 4", "would repeat one greedy completion"),
        (f"sft {GENERATE} --reward_funcs format --reward_weights 1 2", "2 values for 1 rewards"),
        (f"sft {GENERATE} --reward_funcs format --metric_for_best_model eval_pass@8", "needs --num_generations_eval 8"),
        ("rlhf --rlhf_type grpo --reward_funcs format --temperature 0", "use --eval_temperature 0"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(ConfigError, match=message):
        parse(line)


@pytest.mark.parametrize(
    ("line", "temperature", "count"),
    [
        (f"sft {GENERATE}", 0.9, 1),
        (f"sft {GENERATE} --temperature 0", 0, 1),
        ("rlhf --rlhf_type grpo --reward_funcs format --temperature 0.7", 0.7, 8),
        ("rlhf --rlhf_type grpo --reward_funcs format --eval_temperature 0", 0, 1),
        (f"rlhf --rlhf_type gkd {GENERATE} --num_generations_eval 4", 0.9, 4),
    ],
)
def test_defaults(line, temperature, count):
    config = parse(line).config
    assert (config.eval_temperature, config.num_generations_eval) == (temperature, count)


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        (f"sft {GENERATE} --temperature 0.5 --eval_temperature 0.6", "temperature"),
        (f"sft {GENERATE} --eval_temperature 0 --top_p 0.9", "top_p"),
        (f"sft {GENERATE} --eval_iters 0", "predict_with_generate"),
        ("rlhf --rlhf_type gkd --eval_temperature 0", "eval_temperature"),
    ],
)
def test_a_flag_that_changes_nothing_is_named(line, flag):
    assert [each.flag for each in parse(line).resolutions if each.outcome == "no effect"] == [flag]


def test_a_plugins_own_pass_rate_may_choose_the_best_checkpoint(tmp_path):
    (plugin := tmp_path / "own_pass_rate.py").touch()
    config = parse(f"sft --external_plugins {plugin} --metric_for_best_model pass@4").config
    assert config.metric_for_best_model == "pass@4"
