"""`make test-gpu` itself. Its speed part also runs on a CPU, which shows that both sides' commands work."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks import gpu
from benchmarks.measure import Measurement
from benchmarks.workloads import random_model

TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 300}


def test_both_sides_are_credited_with_the_same_work():
    fastest = {"step_time": 2.0, "tokens_per_second": 5000.0, "flops_per_second": 450.0, "memory(GiB)": 30.0}
    ours = Measurement([fastest | {"step_time": 3.0, "flops_per_second": 300.0}, fastest])
    trl = Measurement([{"step_time": 5.0, "memory(GiB)": 40.0}])
    assert gpu.table_row("sft", ours, trl, 1000.0) == ["sft", "5,000", "45.0%", 30.0, "2,000", "18.0%", 40.0, 2.5]


@pytest.mark.slow
def test_without_a_card_it_fails_and_says_why():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-m", "benchmarks.gpu"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "sees no GPU" in result.stderr


@pytest.mark.slow
def test_the_speed_part_trains_every_task_on_both_sides_without_a_download(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments = SimpleNamespace(tasks=gpu.TASKS, rows=4, tokens=2048, trl_size=4)
    succeeded = gpu.compare_speed(random_model(tmp_path / "model", **TINY), arguments, tmp_path, peak=1e12)
    shown = capsys.readouterr().out
    assert succeeded, shown
    assert all(f"| {task} | " in shown for task in gpu.TASKS)
