"""A checkpoint holds what is queued."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from swift_megatron.config.wording import as_typed
from tests.checkpoint.support import assert_identical, assert_same_checkpoint, hf_tensors, state
from tests.rollout.asynchronous.support import MULTI_TURN, errors_of, last, lines, logged, run, trained_prompts
from tests.support.training import assert_same_tensors

medium, slow = pytest.mark.medium, pytest.mark.slow
QUIET = {"REWARD_NOISE": "0"}


def stages(checkpoint):
    return [job.get("stage") for job in state(checkpoint)["trainer"]["rollout_source"]["queue"]["jobs"]]


@pytest.mark.parametrize(
    ("fault", "flags", "message"),
    [
        pytest.param("raise", {}, "The reward delayed failed on ", marks=medium),
        pytest.param("hang", {"reward_timeout": 1}, "did not return within --reward_timeout 1 seconds", marks=slow),
        pytest.param("raise", MULTI_TURN, "KeyError: 'no grader here'", marks=slow),
    ],
    ids=["raise", "hang", "multi-turn"],
)
def test_a_failed_reward_leaves_its_completions_for_the_mended_one(fault, flags, message, configure, tmp_path):
    whole, broken = configure("a", 2, **flags), configure("b", 2, **flags)
    errors = errors_of(whole, (broken, {"REWARD_FAULT": f"3 {fault}"}), broken)

    assert errors[::2] == [None, None] and message in errors[1] and "after step 3 of 6" in errors[1]
    assert stages(tmp_path / "b" / "checkpoint-3") == ["sampled"] * 3
    assert_identical(hf_tensors(last(broken)), hf_tensors(last(whole)))


@slow
def test_a_stop_signal_breaks_off_a_hung_reward_and_saves(configure):
    whole, broken = configure("a", 1), configure("b", 1)
    errors = errors_of(whole, (broken, {"REWARD_FAULT": "3 sigterm"}), broken)

    assert errors[::2] == [None, None] and "Stopped by SIGTERM" in errors[1] and "is saved" in errors[1]
    assert_same_checkpoint(last(broken), last(whole))


@pytest.mark.parametrize("flags", [{"num_iterations": 2}, MULTI_TURN], ids=["mid-rollout", "multi-turn"])
@slow
def test_another_layout_resumes_the_queue(flags, configure, tmp_path):
    whole = configure("a", 2, save_steps=1, lr=1e-3, **flags)
    resumed = configure("b", 2, lr=1e-3, pp=2, resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-1"), **flags)
    run((whole, QUIET), dp=2)
    run((resumed, QUIET))

    assert stages(tmp_path / "a" / "checkpoint-1") == ["rewarded"] * 2
    assert logged(resumed, "reward")[-5:] == logged(whole, "reward")[1:]
    assert_same_tensors(hf_tensors(last(resumed)), hf_tensors(last(whole)))


@slow
def test_other_flags_on_resuming_lose_no_prompt(configure, tmp_path):
    def resumed(name, staleness, source="a", **flags):
        return configure(name, staleness, resume_from_checkpoint=str(tmp_path / source / "checkpoint-2"), **flags)

    whole, synchronous = configure("a", 2, save_steps=2), configure("b", None, save_steps=2, train_iters=8)
    changed = [
        (resumed("off", None), [None] * 4),
        (resumed("less", 1), [0, 1, 1, 1]),
        (resumed("more", 3), [2, 2, 2, 3]),
        (resumed("longer", 2, train_iters=8), [2] * 6),
        (resumed("shorter", 2, train_iters=3), [2]),
        (resumed("hotter", 2, temperature=1.0), [0, 1, 2, 2]),
        (resumed("on", 1, source="b"), [0, 1, 1, 1]),
    ]
    configs = [config for config, _ in changed]
    run(whole, synchronous, *configs)

    for config, staleness in changed:
        count = config.train_iters - 2
        assert trained_prompts(config)[-2 * count :] == trained_prompts(synchronous)[4 : 4 + 2 * count]
        assert [line.get("staleness/max") for line in lines(config)[2:]] == staleness
    assert sum(logged(configs[1], "staleness/dropped_groups")) == 4


@pytest.mark.timeout(1500)
@slow
def test_a_run_that_is_killed_ten_times_trains_each_prompt_once_and_ends_alike(configure, monkeypatch):
    # As on the ranks of the unbroken run: another thread count rounds differently.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    whole, killed = (configure(name, 2, save_steps=2, train_iters=48) for name in "ab")
    run(whole)
    command = [sys.executable, "-m", "swift_megatron", "rlhf", "--rlhf_type", "grpo", "--report_to", "none"]
    for name in killed.model_fields_set - {"task", "report_to"}:
        command += [f"--{name}", *as_typed(getattr(killed, name)).split()]
    log, moments = Path(killed.output_dir, "logging.jsonl"), random.Random(0)
    for step in sorted(moments.sample(range(1, 42), 10)):
        started = time.time()
        with subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL) as process:
            while not (log.exists() and log.stat().st_mtime > started and log.read_text().count("\n") >= step):
                assert process.poll() is None
                time.sleep(0.02)
            time.sleep(moments.random() / 10)
            os.killpg(process.pid, signal.SIGKILL)
        assert not last(killed).exists()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    assert_same_checkpoint(last(killed), last(whole))
    prompts = trained_prompts(killed)
    assert prompts == trained_prompts(whole)
    assert [len(set(prompts[start : start + 24])) for start in range(0, 96, 24)] == [24] * 4
