"""`--enable_dft_loss` and `--enable_channel_loss`."""

from collections import defaultdict

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from swift_megatron import BaseMegatronTrainer, MegatronSFTTrainer
from swift_megatron.errors import ConfigError
from swift_megatron.tasks.setup import Setup
from tests.checkpoint.support import SMALL, assert_same_checkpoint, log, resumable, run
from tests.support.models import make_rows
from tests.support.training import assert_same_run, assert_same_tensors, train
from tests.trainers.offline.runs import config_for, rows_file, train_each
from tests.trainers.offline.trl_runs import assert_matches_trl, train_with_trl
from tests.verify.support import assert_agrees, run_verify

# One row is "rare", so at most one data-parallel rank sees it, and only in the first step.
ROWS = [
    row | ({"channel": "rare" if index == 2 else ("maths", "<b>code</b>")[index % 3 - 1]} if index % 3 else {})
    for index, row in enumerate(make_rows("sft"))
]
BOTH = {"enable_dft_loss": True, "enable_channel_loss": True}


def configure(model, folder, **flags):
    return config_for("sft", model, ROWS, folder, val_dataset=[str(rows_file(folder, ROWS[:3]))], **flags)


def channels_of(line):
    return {key: value for key, value in line.items() if key.startswith("loss_")}


@torch.no_grad()
def expected_channels(folder, rows):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder).double(), AutoTokenizer.from_pretrained(folder)
    losses = defaultdict(list)
    for row in rows:
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"], return_tensors="pt")["input_ids"]
        each = torch.nn.functional.cross_entropy(model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="none")
        losses[f"loss_{row.get('channel')}"] += each.tolist()
    return {key: sum(values) / len(values) for key, values in losses.items()}


@pytest.mark.medium
def test_three_steps_of_dft_match_trl(bare_policy, tmp_path):
    rows = make_rows("sft")
    ours = train(config_for("sft", bare_policy, rows, tmp_path, micro_batch_size=2, enable_dft_loss=True))
    assert_matches_trl(ours, train_with_trl("sft", bare_policy, rows, loss_type="dft"))


@pytest.mark.medium
def test_a_channel_is_the_mean_of_its_tokens_and_changes_no_gradient(bare_policy, tmp_path):
    config = configure(bare_policy, tmp_path, micro_batch_size=4)
    traces = train_each({"plain": config, "channels": config.replace(enable_channel_loss=True)})
    plain, ours = traces["plain"], traces["channels"]
    assert channels_of(ours.lines[0]) == pytest.approx(expected_channels(bare_policy, ROWS[:8]), rel=1e-5)
    assert channels_of(ours.lines[1]).keys() == {"loss_None", "loss_maths", "loss_<b>code</b>"}
    assert channels_of(ours.evaluation).keys() == {"loss_None", "loss_maths", "loss_rare"}
    assert not channels_of(plain.lines[0])
    assert_same_tensors(ours.gradients[2], plain.gradients[2])


@pytest.mark.parametrize(
    ("dp", "layout"),
    [
        pytest.param(2, {}, marks=pytest.mark.medium),
        pytest.param(1, {"tp": 2, "sp": True, "pp": 2}, marks=pytest.mark.slow),
        pytest.param(1, {"cp": 2}, marks=pytest.mark.slow),
    ],
    ids=["dp2", "tp2-pp2", "cp2"],
)
def test_every_layout_gives_the_numbers_of_one_rank(dp, layout, policy, tmp_path):
    expected = train(configure(policy, tmp_path, micro_batch_size=8, **BOTH))
    assert_same_run(train(configure(policy, tmp_path, micro_batch_size=2, **BOTH, **layout), dp), expected)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_cuda_branch_gives_the_numbers_of_the_cpu(policy, tmp_path):
    config = configure(policy, tmp_path, micro_batch_size=4, **BOTH)
    assert_same_run(train(config, cuda=True), train(config))


@pytest.mark.slow
def test_a_run_resumes_exactly_between_two_log_lines(tiny_model, tmp_path):
    model, rows = tiny_model(**SMALL), rows_file(tmp_path, ROWS)
    whole = run(resumable("sft", model, rows, tmp_path / "whole", logging_steps=3, **BOTH))
    config = resumable("sft", model, rows, tmp_path / "broken", logging_steps=3, **BOTH)
    run(config, stop_after=4)
    broken = run(config)
    assert_same_checkpoint(broken / "checkpoint-6", whole / "checkpoint-6")
    assert log(broken) == [pytest.approx(line, rel=1e-12) for line in log(whole)]
    assert channels_of(log(broken)[-1])


@pytest.mark.slow
def test_verify_agrees(policy, tmp_path):
    assert_agrees(run_verify(configure(policy, tmp_path, **BOTH)))


@pytest.mark.medium
@pytest.mark.parametrize("flag", BOTH)
def test_a_trainer_whose_own_loss_would_ignore_a_flag_is_refused(flag, bare_policy, tmp_path):
    setup = Setup.prepare(configure(bare_policy, tmp_path, **{flag: True}), 1)
    for base in (MegatronSFTTrainer, BaseMegatronTrainer):
        with pytest.raises(ConfigError, match=f"--{flag} .* Own has its own"):
            type("Own", (base,), {"loss_func": lambda self, policy: None})(setup)
    type("Own", (MegatronSFTTrainer,), {"token_loss": lambda self, logprobs: -logprobs})(setup)
