"""Through the training loop and the launcher."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from swift_megatron.training.run import run_training
from tests.support.ranks import run_ranks
from tests.trainers.online import rewards


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_completions_are_logged_once_with_their_rewards_and_advantages(configure, dataset, tmp_path):
    flags = {"reward_funcs": ["low_share", "first_id_or_none"], "reward_weights": [2.0, 0.01], "num_iterations": 2}
    config = configure(log_completions=True, save_strategy="no", output_dir=str(tmp_path), **flags)
    run_ranks(2, run_training, config)

    rows, lines = read_lines(tmp_path / "completions.jsonl"), read_lines(tmp_path / "logging.jsonl")
    assert [row["step"] for row in rows] == [1] * 8 + [3] * 8
    assert [row["prompt"] for row in rows[::4]] == [row["prompt"] for row in read_lines(dataset("grpo"))[:4]]
    assert any(row["rewards"]["first_id_or_none"] is None for row in rows)
    assert all(isinstance(row["completion"], str) for row in rows)
    totals = np.array(
        [2 * row["rewards"]["low_share"] + 0.01 * (row["rewards"]["first_id_or_none"] or 0) for row in rows]
    )
    assert [row["reward"] for row in rows] == pytest.approx(totals)
    assert [line["reward"] for line in lines] == pytest.approx([totals[:8].mean()] * 2 + [totals[8:].mean()])
    groups = totals.reshape(4, 4)
    advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, ddof=1, keepdims=True) + 1e-4)
    assert [row["advantage"] for row in rows] == pytest.approx(advantages.ravel(), abs=1e-6)
    assert lines[0]["reward_std"] == pytest.approx(groups[:2].std(1, ddof=1).mean())


@pytest.mark.slow
@pytest.mark.parametrize("tuner_type", ["full", "lora"])
def test_the_sampler_has_the_trained_weights_right_after_a_resume(tuner_type, configure, tmp_path):
    flags = {"tuner_type": tuner_type, "lr": 2e-2, "log_rollout_offpolicy_metrics": True, "save_steps": 2}
    run_ranks(1, run_training, configure(output_dir=str(tmp_path / "first"), **flags))
    resume = {"resume_from_checkpoint": str(tmp_path / "first" / "checkpoint-2"), "output_dir": str(tmp_path / "next")}
    run_ranks(1, run_training, configure(**flags, **resume))

    (line,) = [line for line in read_lines(tmp_path / "next" / "logging.jsonl") if line["step"] == 3]
    assert line["rollout_correction/k3_kl"] < 1e-10 and line["kl"] > 0.01
    assert line["reward"] == read_lines(tmp_path / "first" / "logging.jsonl")[-1]["reward"]


@pytest.mark.slow
def test_a_reward_that_raises_on_rank_1_ends_every_rank_with_its_error(model, dataset, tmp_path):
    command = [sys.executable, "-m", "swift_megatron", "rlhf", "--rlhf_type", "grpo", "--model", str(model)]
    command += ["--dataset", str(dataset("grpo")), "--output_dir", str(tmp_path), "--report_to", "none"]
    command += ["--external_plugins", rewards.__file__, "--reward_funcs", "raises_on_rank_1"]
    command += ["--max_completion_length", "4", "--train_iters", "2"]
    environment = os.environ | {"NPROC_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": ""}
    # Rank 0 waits for rank 1's rewards, and left alone would do so for much longer than this.
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    message = " ".join(result.stderr.split())
    assert result.returncode == 1
    assert (
        "The reward raises_on_rank_1 failed on " in message
        and ".jsonl, line " in message
        and "no grader here" in message
    )
    assert "Traceback" not in message
