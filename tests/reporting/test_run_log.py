import importlib.machinery
import json
import math
import sys
import types
from unittest import mock

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from swift_megatron.checkpoint.run_folder import RunFolder
from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.reporting.dashboards import check_dashboards
from swift_megatron.reporting.formatting import format_duration
from swift_megatron.reporting.run_log import RunLog


def config(report_to=(), **flags):
    return TrainConfig(task="sft", model="x", dataset=["a.jsonl"], report_to=list(report_to), **flags)


def lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text("utf-8").splitlines()]


def train(folder, steps, loss, report_to=()):
    log = RunLog(config(report_to), folder, total_steps=9, first_step=steps[0] - 1)
    for step in steps:
        log.write(step, {"loss": loss})
        log.write_completions(step, [{"completion": "a"}, {"completion": "b"}])
    log.close()


def test_a_line_holds_the_unrounded_values_and_the_progress(tmp_path, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("swift_megatron.reporting.clock.time", types.SimpleNamespace(monotonic=lambda: now[0]))
    log = RunLog(config(), tmp_path, total_steps=100, first_step=5)
    now[0] += 80
    log.write(7, {"loss": 1 / 3, "step_time": np.float32(0.5), "eval_loss": 0.1 + 0.2})
    assert lines(tmp_path / "logging.jsonl") == [
        {
            "step": 7,
            "loss": 1 / 3,
            "step_time": 0.5,
            "eval_loss": 0.1 + 0.2,
            "train_speed(s/it)": 0.5,
            "iteration": "7/100",
            "elapsed_time": "1m 20s",
            "remaining_time": "1h 2m 0s",
        }
    ]


@pytest.mark.parametrize(("seconds", "text"), [(0, "0s"), (59.6, "1m 0s"), (86_405, "1d 0h 0m 5s")])
def test_durations(seconds, text):
    assert format_duration(seconds) == text


def test_values_that_are_not_finite_become_null(tmp_path):
    log = RunLog(config(), tmp_path, total_steps=1)
    log.write(1, {"loss": math.nan, "grad_norm": math.inf})
    log.write_completions(1, [{"reward": np.float32(1), "rewards": {"Format": np.float64("nan")}}])
    (line,) = lines(tmp_path / "logging.jsonl")
    assert (line["loss"], line["grad_norm"]) == (None, None)
    assert lines(tmp_path / "completions.jsonl") == [{"step": 1, "reward": 1.0, "rewards": {"Format": None}}]


def test_any_text_stays_on_one_line_and_reads_back(tmp_path):
    text = '你好 "\\ \n\r\x00\x85\u2028\ud800'
    RunLog(config(), tmp_path, total_steps=1).write_completions(1, [{"completion": text}])
    assert lines(tmp_path / "completions.jsonl") == [{"step": 1, "completion": text}]
    assert "你好" in (tmp_path / "completions.jsonl").read_text("utf-8")


def test_a_resumed_log_keeps_earlier_lines_and_has_each_step_once(tmp_path):
    train(tmp_path, [1, 2, 3, 4], loss=1.0)
    earlier = (tmp_path / "logging.jsonl").read_bytes().splitlines()[:2]
    for name in ("logging.jsonl", "completions.jsonl"):
        with (tmp_path / name).open("ab") as file:
            file.write(b'{"step": 5, "completion": "\xe4\xbd')
    train(tmp_path, [3, 4, 5], loss=2.0)
    logged = [(line["step"], line["loss"]) for line in lines(tmp_path / "logging.jsonl")]
    assert logged == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert (tmp_path / "logging.jsonl").read_bytes().splitlines()[:2] == earlier
    assert [line["step"] for line in lines(tmp_path / "completions.jsonl")] == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_a_kept_line_that_lost_its_newline_is_not_joined_to_the_next(tmp_path):
    (tmp_path / "logging.jsonl").write_text('{"step": 1}')
    train(tmp_path, [2], loss=1.0)
    assert [line["step"] for line in lines(tmp_path / "logging.jsonl")] == [1, 2]


def test_a_fresh_start_drops_stale_lines(tmp_path):
    train(tmp_path, [1, 2], loss=1.0)
    train(tmp_path, [1], loss=2.0)
    assert [line["loss"] for line in lines(tmp_path / "logging.jsonl")] == [2.0]
    assert len(lines(tmp_path / "completions.jsonl")) == 2


def test_a_full_disk_on_resume_leaves_the_log_as_it_was(tmp_path):
    train(tmp_path, [1, 2, 3], loss=1.0)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left")), pytest.raises(RunError, match="No space"):
        train(tmp_path, [2], loss=2.0)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_tensorboard_forgets_the_steps_that_are_taken_again(tmp_path):
    train(tmp_path, [1, 2, 3, 4], loss=1.0, report_to=["tensorboard"])
    # TensorBoard reads event files by name, and two made within a second by one process may sort either way.
    (first,) = (tmp_path / "runs").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))
    train(tmp_path, [3], loss=2.0, report_to=["tensorboard"])
    events = EventAccumulator(str(tmp_path / "runs")).Reload().Tensors("train/loss")
    assert [(event.step, event.tensor_proto.float_val[0]) for event in events] == [(1, 1), (2, 1), (3, 2)]


def test_tensorboard_dir_moves_the_event_files(tmp_path):
    RunLog(config(["tensorboard"], tensorboard_dir=str(tmp_path / "board")), tmp_path, total_steps=1).close()
    assert [path.name for path in tmp_path.iterdir()] == ["board"]


def stand_in(monkeypatch, name):
    module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    module.init = mock.Mock()
    monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.mark.parametrize(("name", "name_keyword"), [("wandb", "name"), ("swanlab", "experiment_name")])
def test_hosted_dashboards_get_the_flags_and_tagged_values(tmp_path, monkeypatch, name, name_keyword):
    module = stand_in(monkeypatch, name)
    flags = config([name], **{f"{name}_project": "owls", f"{name}_exp_name": "night"})
    check_dashboards(flags)
    log = RunLog(flags, tmp_path, total_steps=3)
    log.write(2, {"rewards/chosen": 0.5, "eval_rewards/chosen": 0.25})
    log.close()
    log.close()
    started = module.init.call_args.kwargs
    assert (started["project"], started[name_keyword], started["config"]["model"]) == ("owls", "night", "x")
    assert module.init.return_value.mock_calls == [
        mock.call.log({"train/rewards_chosen": 0.5, "eval/rewards_chosen": 0.25}, step=2),
        mock.call.finish(),
    ]


def test_a_dashboard_that_cannot_start_is_named(tmp_path, monkeypatch):
    stand_in(monkeypatch, "wandb").init.side_effect = RuntimeError("not logged in")
    with pytest.raises(RunError, match="wandb: not logged in"):
        RunLog(config(["wandb"]), tmp_path, total_steps=1)


@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_a_missing_dashboard_is_refused_with_the_install_command(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ConfigError, match=f"pip install {name}"):
        check_dashboards(config([name]))


@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_a_resumed_run_goes_on_in_the_same_hosted_run(tmp_path, monkeypatch, name):
    module = stand_in(monkeypatch, name)

    def opened(folder, first_step, **flags):
        RunLog(config([name], **flags), folder, total_steps=9, first_step=first_step).close()
        return module.init.call_args.kwargs

    first, resumed = opened(tmp_path / "v0", 0), opened(tmp_path / "v0", 4)
    assert (resumed["id"], resumed["resume"]) == (first["id"], "allow")
    elsewhere = config([name], output_dir=str(tmp_path / "v1"), add_version=False)
    with RunFolder.choose(elsewhere, tmp_path / "v0/checkpoint-4").claim(4) as (folder, _):
        assert opened(folder, 4)["id"] == first["id"]
    assert opened(folder, 4, **{f"{name}_exp_name": "branch"})["id"] != first["id"]
    assert opened(tmp_path / "v0", 0)["id"] != first["id"]
    monkeypatch.setenv(f"{name.upper()}_RUN_ID", "mine")
    assert opened(tmp_path / "v2", 0)["id"] == "mine"


def test_a_dashboard_that_goes_away_is_dropped_with_one_warning(tmp_path, monkeypatch, capsys):
    stand_in(monkeypatch, "wandb").init.return_value.log.side_effect = BrokenPipeError("the service ended")
    log = RunLog(config(["wandb"]), tmp_path, total_steps=2)
    for step in (1, 2):
        log.write(step, {"loss": 1.0})
    log.close()
    assert capsys.readouterr().out.count("wandb failed") == 1
    assert len((tmp_path / "logging.jsonl").read_text().splitlines()) == 2
