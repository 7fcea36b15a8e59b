"""The real command, with a reader that goes away and the signals that a terminal sends."""

import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

from tests.checkpoint.support import SMALL, log, names
from tests.launch.test_launcher import PATIENCE, eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tiny_model, dataset, tmp_path):
    started = []

    def start(*flags, ranks=1, python=(), **streams):
        command = [sys.executable, *python, "-m", "swift_megatron", "sft", "--model", tiny_model("llama", **SMALL)]
        command += ["--dataset", dataset("sft"), "--output_dir", tmp_path / "run", "--add_version", "false"]
        command += ["--global_batch_size", "2", "--logging_steps", "1", "--report_to", "none", *flags]
        (tmp_path / "tmp").mkdir()
        environment = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "NPROC_PER_NODE": str(ranks) * (ranks > 1)}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | streams
        started.append(subprocess.Popen(command, env=environment, text=True, **streams))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def wait_for_a_step(process, folder):
    eventually(lambda: (folder / "logging.jsonl").exists() or process.poll() is not None)


ENDLESS = ("--train_iters", "100000", "--save_steps", "100000")


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_that_also_ends_tee_saves_the_step(start, tmp_path, ranks):
    process = start(*ENDLESS, ranks=ranks)
    wait_for_a_step(process, tmp_path / "run")
    for folder in tmp_path.glob("tmp/swift-megatron-*"):
        shutil.rmtree(folder)
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 130
    assert names(tmp_path / "run") == [f"checkpoint-{log(tmp_path / 'run')[-1]['step']}"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_that_hangs_up_saves_the_step(start, tmp_path, ranks):
    ours, theirs = pty.openpty()
    process = start(*ENDLESS, ranks=ranks, stdout=theirs)
    os.close(theirs)
    wait_for_a_step(process, tmp_path / "run")
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    assert process.wait(PATIENCE) == 129
    assert names(tmp_path / "run") == [f"checkpoint-{log(tmp_path / 'run')[-1]['step']}"]


def test_under_nohup_and_with_a_full_log_disk_the_run_finishes(start, tmp_path):
    with open("/dev/full", "w") as full:
        process = start("--train_iters", "60", stdout=full, preexec_fn=lambda: signal.signal(1, signal.SIG_IGN))
    wait_for_a_step(process, tmp_path / "run")
    process.send_signal(signal.SIGHUP)
    assert process.wait(PATIENCE) == 0 and names(tmp_path / "run") == ["checkpoint-60"]


def test_the_first_line_comes_before_any_slow_import_and_each_wait_is_named(start):
    lines = start("--train_iters", "1", python=("-X", "importtime")).communicate(timeout=PATIENCE)[0].splitlines()
    events = [line.split("|")[-1].strip() for line in lines]

    def first(start):
        return next(index for index, event in enumerate(events) if event.startswith(start))

    assert sum(": starting sft" in event for event in events) == 1
    expected = ["swift_megatron 0", "pydantic", "Importing PyTorch", "torch.", "Reading ", "Importing Megatron-Core"]
    order = [first(start) for start in (*expected, "megatron.", "Loading the weights", "swift_megatron: sft")]
    assert order == sorted(order)


def test_two_ranks_print_no_warning_and_each_line_once(start):
    process = start("--train_iters", "2", ranks=2)
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 0 and output.count("Loading the weights") == 1
    assert "Warning" not in output
