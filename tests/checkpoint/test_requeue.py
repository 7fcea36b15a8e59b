"""Which folder and checkpoint a command takes when Slurm starts its job again. tests/slurm has a real requeue."""

import shutil
from collections import Counter

import pytest

from swift_megatron.checkpoint.requeue import Job
from swift_megatron.checkpoint.run_folder import RunFolder
from swift_megatron.checkpoint.saved_run import find_saved_run
from swift_megatron.errors import ConfigError


@pytest.fixture
def start(sft, unbroken, tmp_path, monkeypatch):
    """Starts a command as far as its folder, and leaves the checkpoint `saves` there. Gives both, and the notes."""

    def start(job_id, restarts, saves=None, new_process=True, **flags):
        if new_process:
            monkeypatch.setattr("swift_megatron.checkpoint.requeue._calls", Counter())
        monkeypatch.setenv("SLURM_JOB_ID", str(job_id))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        config = sft(tmp_path, **{"add_version": True, "resume_from_checkpoint": None} | flags)
        job = Job.of(config)
        saved, notes = find_saved_run(config, job)
        chosen = RunFolder.choose(config, saved and saved.folder, job)
        with chosen.claim(saved.step if saved else 0) as (folder, _):
            (folder / "logging.jsonl").touch()
            if saves:
                shutil.copytree(unbroken / f"checkpoint-{saves}", folder / f"checkpoint-{saves}")
        return folder, saved and saved.folder, notes

    return start


def test_each_job_and_each_of_its_commands_goes_on_in_its_own_version(start):
    commands = [(1, {}), (1, {"lr": 0.5}), (2, {})]
    folders = [start(job, 0, saves=2, wandb_exp_name="at noon", **flags)[0] for job, flags in commands]
    assert len(set(folders)) == 3
    for folder, (job, flags) in zip(folders, commands, strict=True):
        assert start(job, 1, wandb_exp_name="at one", **flags) == (folder, folder / "checkpoint-2", [])


def test_equal_calls_of_one_script_keep_their_order(start):
    folders = [start(1, 0, saves=2, new_process=first)[0] for first in (True, False)]
    assert folders[0] != folders[1]
    assert [start(1, 1, new_process=first)[0] for first in (True, False)] == folders


def test_a_command_that_had_not_started_takes_nobodys_checkpoint(start):
    other, _, _ = start(1, 0, saves=2)
    folder, resumed, [note] = start(2, 1)
    assert folder != other and resumed is None and "has no checkpoint of it" in note
    assert start(1, 0)[1] is None


@pytest.mark.parametrize("flags", [{}, {"add_version": False}, {"resume_from_checkpoint": "auto"}], ids=str)
def test_a_job_that_had_not_saved_starts_over_in_its_folder(start, flags):
    folder, _, _ = start(1, 0, **flags)
    start(2, 0, saves=2)
    assert start(1, 1, **flags)[:2] == (folder, None)


def test_a_named_checkpoint_holds_only_until_the_job_has_its_own(start, unbroken):
    named = {"resume_from_checkpoint": str(unbroken / "checkpoint-2")}
    folder, _, _ = start(1, 0, **named)
    assert start(1, 1, saves=4, **named)[:2] == (folder, unbroken / "checkpoint-2")
    assert start(1, 2, **named)[:2] == (folder, folder / "checkpoint-4")


def test_without_versions_only_its_own_job_may_enter_the_folder(start, tmp_path):
    start(1, 0, saves=2, add_version=False)
    assert start(1, 1, add_version=False, lr=0.5)[1] == tmp_path / "checkpoint-2"
    with pytest.raises(ConfigError, match="already holds a run"):
        start(2, 1, add_version=False)
