import pickle
from pathlib import Path
from typing import Literal

import pytest

from swift_megatron import TrainConfig, register_flag
from swift_megatron.cli.train import main
from swift_megatron.config import parse_train_args
from swift_megatron.config.train_config import with_plugins
from swift_megatron.errors import ConfigError
from swift_megatron.plugins.loader import unloaded

ANY = ["--model", "m", "--dataset", "d"]


@pytest.fixture
def plugin(tmp_path):
    path = tmp_path / "plugin.py"
    path.write_text("from swift_megatron import register_flag\nregister_flag('my_bonus', 0.5, 'Added to the reward.')")
    return str(path)


@pytest.mark.parametrize(
    "default, annotation, words, value",
    [
        (0.5, None, ["2"], 2.0),
        (False, None, [], True),
        ("a", None, ["None"], "None"),
        (None, int, ["3"], 3),
        (3, int | None, ["none"], None),
        ([], list[int], ["1", "2"], [1, 2]),
        ("a", Literal["a", "b"], ["b"], "b"),
        ({}, dict[str, int], ['{"a": 1}'], {"a": 1}),
        (None, list[str], ["a", "b"], ["a", "b"]),
        (None, dict[str, int], ['{"a": 1}'], {"a": 1}),
        ([], list, ["a"], ["a"]),
        (1, Literal[1, 2], ["2"], 2),
    ],
)
def test_a_flag_reads_as_its_type(default, annotation, words, value, tmp_path):
    register_flag("mine", default, type=annotation)
    assert parse_train_args("sft", ANY).config.mine == default
    config = parse_train_args("sft", [*ANY, "--mine", *words]).config
    (tmp_path / "args.json").write_text(config.model_dump_json())
    again = parse_train_args("sft", [str(tmp_path / "args.json")]).config
    for copy in (config, again, config.replace(lr=0.1), pickle.loads(pickle.dumps(config))):
        assert (copy.mine, type(copy.mine), copy.model_dump()["mine"]) == (value, type(value), value)


@pytest.mark.parametrize("extra", [[], ["--ignore_args_error", "true"]])
def test_a_plugin_is_loaded_early_only_for_a_flag_that_needs_it(plugin, extra):
    config = parse_train_args("sft", [*ANY, "--external_plugins", plugin, *extra]).config
    assert unloaded([plugin])
    assert parse_train_args("sft", [*ANY, "--my_bonus", "2", "--external_plugins", plugin, *extra]).config.my_bonus == 2
    assert with_plugins(config).my_bonus == 0.5


def test_a_config_takes_a_plugins_flag(plugin):
    assert TrainConfig(task="sft", model="m", external_plugins=plugin, my_bonus=1).my_bonus == 1.0


@pytest.mark.parametrize(
    "words, message",
    [("--my_bonsu 1", "Did you mean --my_bonus"), ("--my_bonus much", "valid number"), ("--my_bonus nan", "finite")],
)
def test_mistakes_are_named(plugin, words, message):
    with pytest.raises(ConfigError, match=message):
        parse_train_args("sft", [*ANY, "--external_plugins", plugin, *words.split()])


def test_a_flag_that_looks_like_one_of_loras_is_not_called_unused():
    register_flag("target_gap", 0.1)
    assert not parse_train_args("sft", [*ANY, "--target_gap", "2"]).resolutions[-1].detail


def test_other_tasks_refuse_a_flag_that_names_its_tasks():
    register_flag("mine", 1, tasks=["kto"])
    assert TrainConfig(task="kto", model="m").mine == 1
    with pytest.raises(ConfigError, match="--mine does not apply"):
        parse_train_args("sft", [*ANY, "--mine", "2"])
    with pytest.raises(ConfigError, match="--mine does not apply"):
        TrainConfig(task="sft", model="m", mine=2)


@pytest.mark.parametrize("name", ["lr", "train_type", "bf16", "max_turns", "replace", "roles", "copy", "--mine", "a b"])
def test_a_name_that_is_taken_or_malformed_is_refused(name):
    with pytest.raises(ConfigError, match="register_flag"):
        register_flag(name, 1)


def test_help_lists_a_plugins_flags(plugin, capsys):
    main(["sft", "--external_plugins", plugin, "--help"])
    assert "--my_bonus FLOAT\n      Added to the reward. Default: 0.5." in capsys.readouterr().out


def test_a_registered_loss_is_loaded_on_demand_and_clipping_flags_get_a_note():
    plugin = str(Path(__file__).parents[2] / "examples/custom_objective/truncated_reinforce.py")
    words = "--rlhf_type grpo --reward_funcs format --loss_type truncated_reinforce --epsilon 0.3"
    notes = parse_train_args("rlhf", [*ANY, *words.split(), "--external_plugins", plugin]).notes
    assert notes == ["--epsilon: no effect: unless this --loss_type reads it from inputs.config."]
