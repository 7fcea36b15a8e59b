"""Which folder a run takes, which checkpoints stay in it, and that nothing there is lost."""

import json
import re
import shutil

import pytest

from swift_megatron.checkpoint.run_folder import RunFolder
from swift_megatron.checkpoint.saved_run import find_saved_run
from swift_megatron.config import TrainConfig
from swift_megatron.config.tasks import BUILT_IN
from swift_megatron.errors import ConfigError
from swift_megatron.training.run import run_training
from tests.checkpoint.support import assert_same_checkpoint, errors_of, log, names, resumable, run, snapshot, state


def test_an_occupied_folder_is_refused_before_the_model_or_data_is_read(sft, stopped):
    before = snapshot(stopped)
    with pytest.raises(ConfigError, match="already holds a run"):
        run_training(sft(stopped, resume_from_checkpoint=None).replace(model="/no/model", dataset=["/no/rows.jsonl"]))
    assert snapshot(stopped) == before


def test_a_file_in_the_way_is_refused(sft, tmp_path):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(ConfigError, match="file is not a folder"):
        run_training(sft(tmp_path / "file/run"))


def test_two_runs_cannot_share_a_folder(sft, tmp_path):
    with RunFolder.choose(sft(tmp_path), None).claim(0):
        assert "exit 2: Another run is writing to" in errors_of(sft(tmp_path))[0]
    # The first one never reached a step, so even a command that does not resume may take its place.
    RunFolder.choose(sft(tmp_path, resume_from_checkpoint=None), None)


@pytest.mark.medium
def test_each_run_gets_a_version_and_auto_finds_the_newest_with_a_checkpoint(sft, tmp_path, unbroken):
    config = sft(tmp_path, add_version=True)
    run(config, stop_after=3)
    with RunFolder.choose(config.replace(resume_from_checkpoint=None), None).claim(0):
        pass
    run(config)
    first, second = names(tmp_path)
    assert re.fullmatch(r"v0-\d{8}-\d{6}", first) and second.startswith("v1-")
    assert_same_checkpoint(tmp_path / first / "checkpoint-6", unbroken / "checkpoint-6")
    assert TrainConfig(**json.loads((tmp_path / first / "args.json").read_text())).model_dump() == config.model_dump()


def test_running_a_finished_run_again_changes_nothing(sft, unbroken):
    before = snapshot(unbroken)
    run(sft(unbroken))
    assert snapshot(unbroken) == before


def test_a_run_killed_before_its_first_checkpoint_starts_over(sft, stopped, unbroken):
    for step in (2, 4):
        shutil.rmtree(stopped / f"checkpoint-{step}")
    run(sft(stopped, save_strategy="no"))
    assert log(stopped) == log(unbroken) == log(stopped / "superseded-1")
    assert names(stopped) == ["superseded-1"]


def test_going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside(sft, stopped, unbroken):
    run(sft(stopped, resume_from_checkpoint=str(stopped / "checkpoint-2"), lr=5e-3, save_total_limit=1))
    assert names(stopped) == ["checkpoint-6", "superseded-1"]
    assert_same_checkpoint(stopped / "superseded-1/checkpoint-4", unbroken / "checkpoint-4")
    assert log(stopped)[:2] == log(unbroken)[:2] and [line["step"] for line in log(stopped)] == [1, 2, 3, 4, 5, 6]


def test_auto_passes_over_a_damaged_checkpoint_and_says_so(sft, stopped):
    (stopped / "checkpoint-4/megatron/__0_0.distcp").unlink()
    saved, notes = find_saved_run(sft(stopped))
    assert saved.step == 2 and "checkpoint-4/megatron/__0_0.distcp is missing" in notes[0]


def test_an_epoch_is_saved_at_the_step_that_ends_it_and_merged_models_follow_the_limit(model, dataset, tmp_path):
    flags = {"num_train_epochs": 3, "save_strategy": "epoch", "save_total_limit": 2, "tuner_type": "lora"}
    run(resumable("sft", model, dataset("sft", 20), tmp_path, merge_lora=True, **flags))
    assert names(tmp_path) == ["checkpoint-5", "checkpoint-5-merged", "checkpoint-8", "checkpoint-8-merged"]


@pytest.mark.parametrize("greater", [None, True])
@pytest.mark.medium
def test_the_best_checkpoint_outlives_the_limit_and_a_resume(sft, dataset, tmp_path, greater):
    flags = {"val_dataset": [str(dataset("sft", 4, 1))], "metric_for_best_model": "loss", "greater_is_better": greater}
    for stop in (3, None):
        run(sft(tmp_path, save_total_limit=1, eval_steps=100, **flags), stop)
    losses = {line["step"]: line["eval_loss"] for line in log(tmp_path) if "eval_loss" in line}
    best = (max if greater else min)(losses, key=losses.get)
    assert list(losses) == [2, 4, 6] and best == (2 if greater else 6)
    assert names(tmp_path) == [f"checkpoint-{step}" for step in sorted({best, 6})]
    assert state(tmp_path / "checkpoint-6")["loop"]["best_step"] == best


@pytest.mark.parametrize(
    ("task", "metric", "flags"),
    [("dpo", "nll_loss", {}), pytest.param("grpo", "eval_kl", {"beta": 0.0}, marks=pytest.mark.slow)],
)
def test_a_best_metric_that_these_flags_lack_is_refused_before_a_step(model, dataset, tmp_path, task, metric, flags):
    flags = flags | {"val_dataset": [str(dataset(task, 4, 1))], "resume_from_checkpoint": None, "eval_on_start": True}
    config = resumable(task, model, dataset(task), tmp_path, metric_for_best_model=metric, train_iters=1, **flags)
    mended = config.replace(metric_for_best_model="rewards/margins" if task == "dpo" else "completions/mean_length")
    error, second_error = errors_of(config, mended)
    assert f"exit 2: --metric_for_best_model {metric} is not evaluated." in error and "loss" in error
    assert second_error is None and state(tmp_path / "checkpoint-1")["loop"]["best_step"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("task", [task for task, spec in BUILT_IN.items() if spec.eval_metrics and task != "pt"])
def test_the_metrics_known_in_advance_are_those_of_an_evaluation(model, dataset, tmp_path, task):
    flags = {"dpo": {"rpo_alpha": 1.0}, "simpo": {"cpo_alpha": 1.0}, "rm": {"center_rewards_coefficient": 0.1}}
    flags = flags.get(task, {}) | {"val_dataset": [str(dataset(task, 4, 1))], "train_iters": 1, "save_strategy": "no"}
    (line,) = log(run(resumable(task, model, dataset(task), tmp_path, **flags)))
    assert {key.removeprefix("eval_") for key in line if key.startswith("eval_")} == set(BUILT_IN[task].eval_metrics)
