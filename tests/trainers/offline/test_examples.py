import subprocess
from pathlib import Path

import pytest

from swift_megatron.config.command_line.parsing import parse_train_args
from swift_megatron.data.prepare import prepare_data
from swift_megatron.tasks.registry import find_task
from tests.support.tokenizer import tiny_tokenizer
from tests.trainers.offline.runs import TASKS

ROOT = Path(__file__).parents[3]
SCRIPTS = [*((task, "laptop") for task in TASKS), *((task, "multi_gpu") for task in ("sft", "dpo", "kto"))]


@pytest.mark.parametrize(("task", "size"), SCRIPTS)
def test_a_script_gives_a_valid_command_that_later_flags_override(task, size, monkeypatch):
    monkeypatch.chdir(ROOT)
    echo = f"""megatron() {{ printf '%s\\n' "$@"; }}; source examples/{task}/{size}.sh --lr 0.5"""
    command, *flags = subprocess.check_output(["bash", "-c", echo], text=True).splitlines()
    parsed = parse_train_args(command, flags)
    assert (parsed.config.task, parsed.config.lr) == (task, 0.5)
    if size == "laptop":
        report = prepare_data(parsed.config, tiny_tokenizer(), find_task(task).sample_kind, 512).report
        assert (report.train_rows, report.val_rows, report.warnings) == (64, 16, [])
