"""A run that learnt nothing does not pass for a success, and what it had learnt stays."""

import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from swift_megatron.engine.learner import Learner
from swift_megatron.errors import RunError
from swift_megatron.reporting.jsonl import read_records
from tests.checkpoint.support import (
    assert_same_checkpoint,
    errors_of,
    hf_tensors,
    log,
    names,
    resumable,
    run,
    run_on_rank,
)
from tests.support.ranks import run_ranks

slow = pytest.mark.slow
PLUGINS = [str(Path(__file__).with_name("rewards.py"))]


@pytest.fixture
def grpo(model, dataset):
    def grpo(folder, *rewards, **flags):
        flags = {"train_iters": 5, "external_plugins": PLUGINS, "reward_funcs": list(rewards)} | flags
        return resumable("grpo", model, dataset("grpo"), folder, **flags)

    return grpo


@slow
@pytest.mark.parametrize("steps", [3, 30])
def test_an_fp16_run_whose_every_loss_is_nan_fails_and_again_when_repeated(sft, model, tmp_path, steps):
    source, tensors = shutil.copytree(model, tmp_path / "model"), hf_tensors(model)
    tensors["model.norm.weight"].fill_(6e4)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    config = sft(tmp_path / "run", torch_dtype="float16", train_iters=steps, save_steps=100).replace(model=str(source))
    for error in errors_of(config, config):
        assert error.startswith("exit 1:") and "The loss" in error and "--torch_dtype bfloat16" in error
    assert log(tmp_path / "run")[-1]["step"] < 10


def overflow_always():
    update = Learner.update

    def overflowing(learner, step):
        learner.model.trainable_shards[0].parameter.main_grad.fill_(math.inf)
        return update(learner, step)

    Learner.update = overflowing


@slow
def test_a_run_without_one_update_fails(sft, tmp_path):
    with pytest.raises(RunError, match="not finite in any of the 6 step"):
        run(sft(tmp_path, torch_dtype="float16"), prepare=overflow_always)


def _wreck_at_the_third_step(value):
    update = Learner.update

    def wrecking(learner, step):
        result = update(learner, step)
        if step == 2:
            for shard in learner.model.trainable_shards:
                shard.local.copy_(torch.sign(shard.local) * value)
        return result

    Learner.update = wrecking


def make_weights_huge():
    _wreck_at_the_third_step(3e38)


def make_fp16_overflow():
    _wreck_at_the_third_step(6e4)


def make_weights_nan():
    _wreck_at_the_third_step(math.nan)


@pytest.mark.parametrize(
    ("wreck", "flags", "kept"),
    [
        (make_fp16_overflow, {"save_total_limit": 2}, [2, 6]),
        pytest.param(make_fp16_overflow, {"save_total_limit": 1, "async_save": True}, [2, 6], marks=slow),
        pytest.param(make_fp16_overflow, {"save_total_limit": 1, "max_nonfinite_steps": 2}, [2, 4], marks=slow),
        pytest.param(make_weights_nan, {"save_total_limit": 1}, [2], marks=slow),
        pytest.param(make_weights_huge, {"save_total_limit": 1, "torch_dtype": "float32"}, [2], marks=slow),
    ],
)
@pytest.mark.medium
def test_a_diverged_run_fails_and_keeps_its_last_good_checkpoint(sft, tmp_path, wreck, flags, kept):
    with pytest.raises(RunError, match=r"not finite.*The last good checkpoint is \S+checkpoint-2;"):
        run(sft(tmp_path, **{"save_steps": 1, "torch_dtype": "float16"} | flags), prepare=wreck)
    assert names(tmp_path) == [f"checkpoint-{step}" for step in kept]
    assert all(tensor.abs().max() < 10 for tensor in hf_tensors(tmp_path / "checkpoint-2").values())


def exit_in_an_update():
    Learner.update = lambda *_: sys.exit(0)


@slow
def test_an_exit_from_a_users_code_is_a_failure(grpo, sft, tmp_path):
    (error,) = errors_of(grpo(tmp_path / "reward", "exits"))
    assert error.startswith("exit 1: The reward exits failed") and "SystemExit" in error
    with pytest.raises(RunError, match=r"test_failures.py, line \d+, ended the run with SystemExit\(0\)"):
        run(sft(tmp_path / "trainer"), prepare=exit_in_an_update)


@slow
def test_rewards_that_give_no_number_fail_the_run(grpo, tmp_path):
    throughout, weightless, later, one_of_two = errors_of(
        grpo(tmp_path / "a", "never", train_iters=2),
        grpo(tmp_path / "b", "never", "low_ids", reward_weights=[1, 0], steps_per_generation=2, train_iters=2),
        grpo(tmp_path / "c", "gives_up", max_nonfinite_steps=2),
        grpo(tmp_path / "d", "never", "low_ids", train_iters=2),
    )
    for error in (throughout, weightless):
        assert error.startswith("exit 1: The reward never gave None or NaN for every completion in 2 step(s)")
    assert "gives_up gave None or NaN" in later and names(tmp_path / "c") == ["checkpoint-4"]
    assert one_of_two is None


def _outcome(config):
    from swift_megatron.training.run import run_training

    with pytest.raises(RunError) as raised:
        run_training(config)
    return raised.value.exit_code, str(raised.value)


@slow
@pytest.mark.parametrize(
    ("how", "flags", "status", "cause"),
    [("SIGTERM", {}, 143, "hangs was broken off"), ("silently", {"reward_timeout": 3.0}, 1, "--reward_timeout 3")],
)
def test_a_hanging_reward_costs_no_finished_step(grpo, tmp_path, monkeypatch, how, flags, status, cause):
    whole = run(grpo(tmp_path / "whole", "hangs"), dp=2)
    monkeypatch.setenv("HANG", how)
    for code, message in run_ranks(2, _outcome, grpo(tmp_path / "run", "hangs", **flags)):
        assert code == status and cause in message and "after step 2 of 5" in message
    monkeypatch.delenv("HANG")
    assert names(tmp_path / "run") == ["checkpoint-2"]
    resumed = run(grpo(tmp_path / "run", "hangs"), dp=2)
    assert_same_checkpoint(resumed / "checkpoint-5", whole / "checkpoint-5")
    assert log(resumed) == log(whole)


@slow
def test_a_reward_that_ctrl_c_makes_fail_does_not_prevent_the_save(grpo, tmp_path):
    (error,) = errors_of(grpo(tmp_path, "loses_its_child_to_ctrl_c"))
    assert error.startswith("exit 130:") and names(tmp_path) == ["checkpoint-2"]


@slow
def test_what_a_reward_logs_reaches_the_log_line(grpo, dataset, tmp_path):
    config = grpo(tmp_path, "chatty", train_iters=2, log_completions=True, val_dataset=[str(dataset("grpo", 3, 1))])
    run_ranks(2, run_on_rank, config)
    first, last = log(tmp_path)
    assert (first["step"], first["logged/step"]) == (1, -1)
    for line, prefix in ((first, ""), (last, ""), (last, "eval_")):
        assert line[f"{prefix}tokens"] == pytest.approx(line[f"{prefix}completions/mean_length"])
    rows = [row for row in read_records(tmp_path / "completions.jsonl") if row["step"] == 1]
    assert sum(row["extras"]["tokens"] for row in rows) / len(rows) == first["completions/mean_length"]


@slow
def test_in_a_run_a_class_sees_the_prompts_opening_and_a_function_does_not(grpo, tmp_path):
    (line,) = log(run(grpo(tmp_path, "opened", "starts_with_think", response_prefix="<think>\n", train_iters=1)))
    assert (line["rewards/StartsWithThink/mean"], line["rewards/starts_with_think/mean"]) == (1, 0)
