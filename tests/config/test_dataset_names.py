import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.config import TrainConfig
from swift_megatron.config.dataset_names import dataset_names, split_key
from swift_megatron.errors import ConfigError


@pytest.mark.parametrize(
    ("specs", "names"),
    [
        ("a.jsonl", ""),
        ("<eval_dataset:math>", "math"),
        ("data/math.jsonl#100 ~/code/ hf::owner/Qwen2.5-chat", "math code Qwen2.5-chat"),
        ("x/gsm/test.jsonl x/math/test.jsonl dev.csv", "gsm_test math_test dev"),
        ("a/v1/test.json b/v1/test.json c/v2/test.json", "a_v1_test b_v1_test v2_test"),
        ("openai/gsm8k:main openai/gsm8k:socratic o/mmlu:law/art#5", "gsm8k_main gsm8k_socratic mmlu_law_art"),
        ("val.jsonl val.csv", "val.jsonl val.csv"),
        ("val.jsonl#10 val.jsonl#20", "val_10 val_20"),
        ("val.jsonl val.jsonl", "val_1 val_2"),
        ("<eval_dataset:math> <eval_dataset:a/b:c#1>", "math a_b_c_1"),
        ("nll.jsonl a.jsonl a_value.jsonl reward.csv", "nll_data a a_value_data reward_data"),
        ("\x1b[1m.jsonl . 数学.jsonl", "1m data 数学"),
    ],
)
def test_names_are_as_short_as_tells_them_apart(specs, names):
    assert dataset_names(specs.split()) == names.split()


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(
        st.lists(st.sampled_from([*"a/_:#1.", "nll", "_data", ".csv"]), max_size=5).map("".join), min_size=2, max_size=6
    )
)
def test_no_two_keys_are_the_same(specs):
    names, own = dataset_names(specs), ["loss", "nll_loss"]
    assert len(names) == len(specs) and all(re.fullmatch(r"[\w.-]+", name) for name in names)
    keys = {f"{name}_{key}" if name else key: (name, key) for name in ["", *names] for key in own}
    assert len(keys) == len(own) * (1 + len(specs))
    assert {key: split_key(key, names) for key in keys} == keys


def test_a_dataset_may_choose_the_best_checkpoint():
    flags = {"task": "sft", "model": "m", "dataset": ["d"], "val_dataset": ["math.jsonl", "code.jsonl"]}
    assert TrainConfig(**flags, metric_for_best_model="eval_code_loss").metric_for_best_model == "eval_code_loss"
    with pytest.raises(ConfigError, match="Choose from loss, math_loss, code_loss"):
        TrainConfig(**flags, metric_for_best_model="chat_loss")
