"""Kills, signals, full disks and gradients that are not finite."""

import errno
import math
import resource
import signal

import pytest
import torch.distributed as dist

from swift_megatron.checkpoint import shards
from swift_megatron.engine.learner import Learner
from swift_megatron.errors import RunError
from tests.checkpoint import fault_injection
from tests.checkpoint.fault_injection import Launched, command, logged_steps, wait_until
from tests.checkpoint.support import assert_identical, assert_same_checkpoint, hf_tensors, log, names, run, state
from tests.support.ranks import run_ranks


@pytest.mark.slow
def test_a_run_killed_inside_a_save_resumes_to_the_same_weights(model, dataset, tmp_path):
    assert fault_injection.inject_faults(model, dataset("dpo", 10), tmp_path, kills=2, launched=0, seed=0) >= 1


@pytest.mark.slow
def test_sigterm_to_the_launcher_saves_the_step_and_leaves_no_process(model, dataset, tmp_path):
    folder = tmp_path / "run"
    flags = ("--train_iters", "100000", "--save_steps", "100000")
    launch = Launched(command(model, dataset("dpo", 10), folder, *flags), tmp_path)
    try:
        wait_until(launch, lambda: logged_steps(folder) >= 2)
        processes = launch.everything()
        launch.process.send_signal(signal.SIGTERM)
        status, stderr = launch.wait()
    finally:
        if launch.running():
            launch.process.kill()
    step = log(folder)[-1]["step"]
    assert status == 128 + signal.SIGTERM and f"Stopped by SIGTERM after step {step} " in stderr
    assert "Traceback" not in stderr
    assert names(folder) == [f"checkpoint-{step}"] and state(folder / f"checkpoint-{step}")["trainer"]["step"] == step
    assert not [process for process in processes if process.is_running() and process.status() != "zombie"]


def limit_files_to_50_kb():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def limit_files_to_200_kb():
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))


@pytest.mark.parametrize(
    ("limit", "async_save"),
    [(limit_files_to_50_kb, False), (limit_files_to_200_kb, False), (limit_files_to_200_kb, True)],
    ids=["safetensors", "shards", "shards-in-the-background"],
)
def test_a_full_disk_fails_the_run_and_keeps_the_previous_checkpoint(sft, stopped, unbroken, limit, async_save):
    config = sft(stopped, save_total_limit=1, async_save=async_save)
    with pytest.raises(RunError, match=r"Could not save \S+checkpoint-6: .*File too large. checkpoint-4 is intact"):
        run(config, prepare=limit)
    assert names(stopped) == ["checkpoint-2", "checkpoint-4"]
    run(config)
    assert names(stopped) == ["checkpoint-6"]
    assert_same_checkpoint(stopped / "checkpoint-6", unbroken / "checkpoint-6")


def _fail_to_write_on_rank_1(config):
    from swift_megatron.training.run import run_training

    def fail(*_):
        raise OSError(errno.EIO, "the disk of rank 1 broke")

    if dist.get_rank() == 1:
        shards._Writer.write_data = fail
    with pytest.raises(RunError) as raised:
        run_training(config)
    return str(raised.value)


def test_one_rank_that_cannot_save_stops_all_with_its_error(sft, tmp_path):
    errors = run_ranks(2, _fail_to_write_on_rank_1, sft(tmp_path))
    assert all("the disk of rank 1 broke" in error for error in errors)
    assert names(tmp_path) == []


def _spoil(condition):
    update = Learner.update

    def spoiled(learner, step):
        if condition(learner, step):
            learner.model.trainable_shards[0].parameter.main_grad.fill_(math.inf)
        return update(learner, step)

    Learner.update = spoiled


def spoil_from_the_third_step():
    _spoil(lambda _, step: step >= 2)


def overflow_above_a_scale_of_one():
    _spoil(lambda learner, _: learner.loss_scale > 1)


def test_gradients_that_are_not_finite_leave_the_weights_alone_and_then_stop_the_run(sft, tmp_path):
    with pytest.raises(RunError, match="not finite in 3 steps in a row, up to step 5"):
        run(sft(tmp_path, max_nonfinite_steps=3), prepare=spoil_from_the_third_step)
    assert [line.get("skipped_steps") for line in log(tmp_path)] == [None, None, 1, 1]
    assert_identical(hf_tensors(tmp_path / "checkpoint-4"), hf_tensors(tmp_path / "checkpoint-2"))


@pytest.mark.medium
def test_an_fp16_loss_scale_may_take_many_steps_to_settle_even_across_a_resume(sft, tmp_path):
    config = sft(tmp_path, torch_dtype="float16", max_nonfinite_steps=1)
    for stop in (2, None):
        run(config, stop, prepare=overflow_above_a_scale_of_one)
    assert [line.get("skipped_steps") for line in log(tmp_path)] == [1, 1, 1, 1, None, None]
    counters = state(tmp_path / "checkpoint-6")["optimizers"]["policy"]
    assert (counters["updates"], counters["loss_scale"]["scale"]) == (2, 1.0)
