import os
import subprocess
import sys
import types
from unittest import mock

import pytest

from swift_megatron.cli import train
from swift_megatron.cli.command import parse_training_command
from swift_megatron.cli.main import main
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.launch.cluster import LAUNCH_ID, Cluster, rank_environment
from swift_megatron.launch.failures import Failure

SFT = ["sft", "--model", "absent/model", "--dataset", "absent.jsonl"]


@pytest.fixture(autouse=True)
def private_environment():
    with mock.patch.dict(os.environ):
        for name in ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK", LAUNCH_ID):
            os.environ.pop(name, None)
        yield


@pytest.fixture
def run_training(monkeypatch):
    module = types.SimpleNamespace(run_training=mock.Mock())
    monkeypatch.setitem(sys.modules, "swift_megatron.training.run", module)
    return module.run_training


@pytest.fixture
def launch(monkeypatch):
    monkeypatch.setattr(train, "launch", mock.Mock(return_value=7))
    return train.launch


@pytest.mark.parametrize(
    ("argv", "status", "unwanted"),
    [
        (["--help"], 0, {"pydantic"}),
        (["rlhf", "--help"], 0, set()),
        ([*SFT, "--print_config", "true"], 0, set()),
        ([*SFT, "--lrr", "1"], 2, set()),
    ],
)
def test_help_and_flag_errors_import_nothing_slow(argv, status, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "swift_megatron", *argv]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status and "swift_megatron.errors" in imported
    assert not imported & {"torch", "numpy", "transformers", "datasets", *unwanted}


def test_help_is_grouped_and_lists_only_the_flags_of_the_task(capsys):
    def flags_in(*argv):
        assert main([*argv, "--help"]) == 0
        lines = capsys.readouterr().out.splitlines()
        assert "Parallelism and memory:" in lines
        return {line.split()[0] for line in lines if line.startswith("  --")}

    some = {"--lr", "--rlhf_type", "--calculate_KL", "--num_generations"}
    assert flags_in("sft") & some == {"--lr"}
    assert flags_in("rlhf", "--rlhf_type", "kto") & some == {"--lr", "--rlhf_type", "--calculate_KL"}
    assert flags_in("rlhf") >= some


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["stf"], "stf is not a command. Did you mean sft?"),
        (["sft", "model"], "model is not a flag."),
        ([*SFT, "--lrr", "1"], "--lrr is not a flag. Did you mean --lr?"),
    ],
)
def test_a_mistake_exits_2_with_one_line_before_any_rank_starts(capsys, launch, argv, message):
    os.environ["NPROC_PER_NODE"] = "2"
    assert main(argv) == 2
    stderr = capsys.readouterr().err
    assert stderr.startswith(f"error: {message}") and stderr.count("\n") == 1
    launch.assert_not_called()


def test_print_config_shows_values_and_fates_and_starts_nothing(capsys, launch, run_training):
    os.environ["NPROC_PER_NODE"] = "64"
    assert main([*SFT, "--train_type", "lora", "--print_config", "true"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"lr 0.0001", "--model honoured", "--train_type translated: --tuner_type lora"} <= set(lines)
    assert not launch.called and not run_training.called


def test_one_process_trains_in_place_with_a_fresh_launch_id(run_training):
    os.environ[LAUNCH_ID] = "stale"
    assert main([*SFT, "--bf16"]) == 0
    config, notes = run_training.call_args.args
    assert (config.task, notes) == ("sft", ["--bf16: translated: --torch_dtype bfloat16."])
    assert os.environ[LAUNCH_ID] != "stale"


def test_a_failed_run_exits_with_its_own_status(capsys, run_training):
    run_training.side_effect = RunError("The disk is full.")
    assert main(SFT) == 1
    assert capsys.readouterr().err == "error: The disk is full.\n"


def test_a_files_env_starts_ranks_but_overrides_nothing(tmp_path, launch):
    path = tmp_path / "run.json"
    path.write_text('{"ENV": {"NPROC_PER_NODE": 2, "MASTER_PORT": 1}, "model": "x", "dataset": ["a"]}')
    os.environ["MASTER_PORT"] = "29600"
    assert main(["sft", str(path)]) == 7
    launch.assert_called_once_with("swift_megatron.cli.train", ["sft", str(path)])
    assert Cluster.from_environment() == Cluster(2, 1, 0, "127.0.0.1", 29600)


def test_a_rank_does_not_launch_again_and_keeps_the_launch_id(launch, run_training):
    os.environ.update({"NPROC_PER_NODE": "2", "LOCAL_RANK": "1", "WORLD_SIZE": "2", LAUNCH_ID: "shared"})
    assert main(SFT) == 0
    assert (launch.called, run_training.called, os.environ[LAUNCH_ID]) == (False, True, "shared")


def test_ranks_of_the_users_own_torchrun_agree_on_an_id_and_keep_their_settings():
    os.environ.update({"OMP_NUM_THREADS": "5", "CUDA_DEVICE_MAX_CONNECTIONS": "8"})
    first, second = (rank_environment(2, siblings_started=True) for _ in range(2))
    assert first == second
    assert (first["OMP_NUM_THREADS"], first["CUDA_DEVICE_MAX_CONNECTIONS"]) == ("5", "8")


@pytest.mark.parametrize(
    ("name", "value"),
    [("NPROC_PER_NODE", "two"), ("NPROC_PER_NODE", "0"), ("NODE_RANK", "1"), ("MASTER_PORT", "70000")],
)
def test_a_bad_launch_variable_is_named(capsys, name, value):
    os.environ.update({"NNODES": "1", name: value})
    assert main(SFT) == 2
    assert capsys.readouterr().err.startswith(f"error: {name}={value} is not valid")


def test_a_pasted_training_command_may_keep_its_variables_and_program_name():
    parsed = parse_training_command(["NPROC_PER_NODE=4", "NNODES=2", ".venv/bin/megatron", *SFT])
    assert (parsed.config.task, Cluster.from_environment().world_size) == ("sft", 8)
    with pytest.raises(ConfigError, match="Expected a training command"):
        parse_training_command(SFT[1:])


def test_escape_codes_reach_the_terminal_through_no_kind_of_error(capsys, run_training, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["megatron", *SFT])
    monkeypatch.setattr("threading.Timer", mock.Mock())
    monkeypatch.setattr("swift_megatron.cli.main.claim_process", mock.Mock())
    os.environ["GLIBC_TUNABLES"] = "as given"
    for error in (RunError("\x1b[2J"), ValueError("\x1b[2J")):
        run_training.side_effect = error
        assert main() == 1
        for text in (capsys.readouterr().err, str(Failure.from_exception(1, error))):
            assert r"\x1b[2J" in text and "\x1b" not in text
