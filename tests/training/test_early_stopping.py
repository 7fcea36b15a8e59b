"""`--early_stop_interval`."""

import contextlib
import io
import signal
import threading
from unittest.mock import patch

import pytest

from swift_megatron.config.command_line.parsing import parse_train_args
from swift_megatron.errors import ConfigError
from swift_megatron.parallel.stop_requests import AbandonedStep, StoppedError
from swift_megatron.trainers.grpo import MegatronGRPOTrainer
from swift_megatron.trainers.sft import MegatronSFTTrainer
from swift_megatron.training.run import run_training
from tests.checkpoint.support import SMALL, assert_same_checkpoint, log, names, resumable, run_on_rank, snapshot, state
from tests.rollout.asynchronous.test_servers import SERVER, StandIn, use_stand_in
from tests.support.ranks import run_ranks
from tests.support.training import make_config

# By step. The gain at step 3 starts the count again, and the tie at step 5 is no gain.
LOSSES = [None, 5.0, 6.0, 4.0, 4.5, 4.0, 4.2, 3.0, 3.5, 3.6]


def output_of(config, **options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_on_rank(config, **options)
    return output.getvalue()


def stopped_requeued_and_extended(whole, broken, folder):
    MegatronSFTTrainer.custom_log = lambda trainer, values: values | {"loss": LOSSES[trainer.step]}
    outputs = [output_of(whole)]
    evaluate = MegatronSFTTrainer.evaluate

    def broken_off(trainer):
        if trainer.step == 5:
            raise AbandonedStep("A reward was broken off.", signal.SIGTERM)
        return evaluate(trainer)

    output_of(broken, stop_after=4)
    with patch.object(MegatronSFTTrainer, "evaluate", broken_off), pytest.raises(StoppedError):
        run_training(broken)
    output_of(broken)
    before = snapshot(folder)
    outputs.append(output_of(whole))
    assert snapshot(folder) == before
    output_of(whole.replace(early_stop_interval=4, output_dir=f"{folder}-more", resume_from_checkpoint=str(folder)))
    return outputs


@pytest.mark.medium
def test_a_run_stops_keeps_its_best_resumes_exactly_and_stays_stopped(tiny_model, dataset, tmp_path):
    flags = {"val_dataset": [str(dataset("sft", 4, 1))], "early_stop_interval": 3, "eval_steps": 1, "train_iters": 9}
    whole, broken = (
        resumable("sft", tiny_model("llama", **SMALL), dataset("sft"), tmp_path / name, save_total_limit=1, **flags)
        for name in ("whole", "broken")
    )
    first, requeued = run_ranks(2, stopped_requeued_and_extended, whole, broken, tmp_path / "whole")[0]
    cause = "eval_loss has not improved in 3 evaluation(s) since step 3 (--early_stop_interval 3)"
    assert f"Stopped early after step 6 of 9: {cause}." in first and "Best eval_loss: 4, at checkpoint-3" in first
    assert f"checkpoint-6 was stopped early: {cause}, so nothing is left to train" in requeued
    assert names(tmp_path / "whole") == names(tmp_path / "broken") == ["checkpoint-3", "checkpoint-6"]
    assert_same_checkpoint(tmp_path / "broken/checkpoint-6", tmp_path / "whole/checkpoint-6")
    assert log(tmp_path / "broken") == log(tmp_path / "whole")
    assert names(tmp_path / "whole-more") == ["checkpoint-7", "checkpoint-9"]


def last_evaluation_broken_off(whole, broken):
    run_training(whole)
    stop = AbandonedStep("A reward was broken off.", signal.SIGTERM)
    with patch.object(MegatronSFTTrainer, "evaluate", side_effect=stop), pytest.raises(StoppedError):
        run_training(broken)
    for _ in range(2):
        run_training(broken)


@pytest.mark.medium
def test_a_resume_makes_up_the_last_evaluation_and_logs_it_once(tiny_model, dataset, tmp_path):
    flags = {"val_dataset": [str(dataset("sft", 4, 1))], "eval_steps": 2, "train_iters": 2}
    model = tiny_model("llama", **SMALL)
    whole, broken = (resumable("sft", model, dataset("sft"), tmp_path / name, **flags) for name in ("whole", "broken"))
    run_ranks(1, last_evaluation_broken_off, whole, broken)
    assert log(tmp_path / "broken") == log(tmp_path / "whole") and "eval_loss" in log(tmp_path / "whole")[-1]
    assert names(tmp_path / "broken") == ["checkpoint-2"]


@pytest.mark.parametrize(("task", "metric"), [("sft", "loss"), ("dpo", "loss"), ("grpo", "reward"), ("ppo", "reward")])
def test_the_default_metric_follows_the_task(task, metric):
    config = make_config(task, "model", "rows.jsonl", val_dataset=["held_out.jsonl"], early_stop_interval=2)
    assert config.watched_metric == metric
    assert config.replace(early_stop_interval=None).watched_metric is None


def test_it_needs_validation_rows():
    with pytest.raises(ConfigError, match="--early_stop_interval needs --val_dataset"):
        parse_train_args("sft", ["--model", "m", "--dataset", "rows.jsonl", "--early_stop_interval", "2"])


def stop_with_rollouts_queued(config):
    use_stand_in()
    MegatronGRPOTrainer.custom_log = lambda trainer, values: values | {"reward": -trainer.step}
    with patch.object(StandIn, "close") as close:
        run_training(config)
    return close.call_count, [thread.name for thread in threading.enumerate() if not thread.daemon]


@pytest.mark.medium
def test_asynchronous_rollouts_are_saved_and_their_sampler_closed(tiny_model, dataset, tmp_path):
    flags = {"val_dataset": [str(dataset("grpo", 2, 1))], "early_stop_interval": 1, "eval_steps": 1}
    flags |= {"async_generate": True, "max_staleness": 2, **SERVER}
    config = resumable("grpo", tiny_model("llama", **SMALL), dataset("grpo"), tmp_path, **flags)
    assert run_ranks(2, stop_with_rollouts_queued, config) == [(1, ["MainThread"])] * 2
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-2"]
    assert state(tmp_path / "checkpoint-2")["trainer"]["rollout_source"]["queue"]["jobs"]
