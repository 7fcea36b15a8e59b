"""What `train` makes of its arguments, up to the rows that it reads."""

import copy
from fractions import Fraction
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

from swift_megatron import TrainConfig, train
from swift_megatron.data.io.arguments import datasets_of
from swift_megatron.data.io.in_memory import find_in_memory, lending_datasets
from swift_megatron.data.prepare import prepare_data
from swift_megatron.errors import DataError, SwiftMegatronError
from tests.support.tokenizer import tiny_tokenizer

ROWS = [{"prompt": [{"role": "user", "content": text}], "answers": [1, 2]} for text in "abc"]
TABLE = datasets.Dataset.from_list(ROWS)


class MapStyle(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return ROWS[index % 3] | {"answers": torch.tensor([1, 2])}


def rows_of(given):
    (dataset,) = datasets_of("train_dataset", given)
    return [row for _, row in dataset.rows({})]


def prepared(given, **flags):
    (dataset,) = datasets_of("train_dataset", given)
    with lending_datasets([dataset]):
        config = TrainConfig(task="grpo", dataset=dataset.name, **flags)
        return prepare_data(config, tiny_tokenizer(), "prompt", 64)


@pytest.fixture
def started(monkeypatch):
    """`started(flags, ...)` is the config with which `train(config, ...)` starts the run."""
    monkeypatch.setattr("swift_megatron.launch.script_tasks.become_rank", lambda: None)
    monkeypatch.setattr("swift_megatron.training.run.run_training", lambda config, *_: config)
    return lambda flags, *args, **kwargs: train(TrainConfig(**{"task": "sft", "model": "m"} | flags), *args, **kwargs)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda form=form: TABLE.with_format(form) for form in (None, "numpy", "torch", "pandas", "arrow")),
        lambda: TABLE.to_iterable_dataset().with_format("numpy"),
        lambda: datasets.Dataset.from_dict({"at": [0, 1, 2]}).with_transform(lambda batch: TABLE[batch["at"]]),
        TABLE.to_pandas,
        MapStyle,
        lambda: tuple(row | {"answers": (np.int64(1), 2)} for row in ROWS),
        lambda: [row | {"answers": {2, 1}} for row in ROWS],
    ],
)
def test_each_kind_of_dataset_gives_plain_rows(make):
    assert repr(rows_of(make())) == repr(ROWS)


def test_gaps_are_none_and_arrow_adds_no_keys():
    assert rows_of(pd.DataFrame([{"a": "x", "b": 1.5}, {}])) == [{"a": "x", "b": 1.5}, {"a": None, "b": None}]
    uneven = [{"tool": {"a": 1}}, {"tool": {"b": 2}}]
    assert rows_of(datasets.Dataset.from_list(uneven)) == uneven
    assert rows_of([{"tool": {"a": None}}]) == [{"tool": {"a": None}}]


def test_the_cache_follows_what_a_transform_reads_and_leaves_the_rows_alone():
    rows = copy.deepcopy(ROWS)
    table = datasets.Dataset.from_dict({"at": [0, 1, 2]})
    table.set_transform(lambda batch: {key: [rows[at][key] for at in batch["at"]] for key in ROWS[0]})
    first, same = (prepared(each, load_from_cache_file=True, system="Hi.") for each in (table, rows))
    assert rows == ROWS
    rows[2]["answers"] = [3]
    assert first.fingerprint == same.fingerprint != prepared(table, load_from_cache_file=True, system="Hi.").fingerprint


def failing(batch):
    return {"prompt": [str(1 / (2 - at)) for at in batch["at"]]}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([*ROWS, "text"], r"train_dataset\[3\]: the row is a str"),
        ({"math": [{"prompt": [{"role": "owl", "content": "a"}]}]}, r"train_dataset\['math'\]\[0\]: .*role"),
        (datasets.Dataset.from_dict({"at": [0, 1, 2]}).with_transform(failing), r"\[2\] cannot be read: ZeroDivision"),
    ],
)
def test_an_error_names_the_rows_index(given, message):
    with pytest.raises(DataError, match=message):
        prepared(given, strict=True)


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        ({}, {"train_dataset": None}, "Give train.. a train_dataset"),
        ({}, {"train_dataset": datasets.DatasetDict(train=TABLE, test=TABLE)}, r"train, test.*dataset\['train'\]"),
        ({}, {"train_dataset": {"prompt": ["a", "b"]}}, "dict of columns"),
        ({}, {"train_dataset": {"prompt": "a"}}, "single row in a list"),
        ({}, {"train_dataset": iter(ROWS)}, "only once"),
        ({}, {"train_dataset": 3}, "train_dataset is a int"),
        ({}, {"eval_dataset": {"a": ROWS, "b": []}}, r"eval_dataset\['b'\] has no rows"),
        ({}, {"train_dataset": TABLE.to_iterable_dataset()}, "train_iters to stream it"),
        ({"dataset": "a.jsonl"}, {}, "Keep one"),
        ({"dataset": ROWS}, {}, "Give objects to train.. as train_dataset"),
        ({"system": Path("prompt.md")}, {}, "only a .txt file"),
        ({}, {"model": "other"}, "Keep one"),
        ({"model": None}, {}, "--model is missing"),
        ({"metric_for_best_model": "loss"}, {}, "needs --val_dataset"),
        ({}, {"reward_funcs": [len]}, "does not apply to `megatron sft`"),
        ({"task": "grpo"}, {}, "needs a reward"),
        ({"task": "grpo"}, {"reward_funcs": [len, 3]}, r"reward_funcs\[1\] is a int"),
        ({"task": "grpo", "reward_weights": [1, 2]}, {"reward_funcs": len}, "2 values for 1 rewards"),
        ({"task": "grpo", "reward_funcs": "format"}, {"reward_funcs": len}, "Keep one"),
    ],
)
def test_a_wrong_argument_is_refused_and_leaves_nothing_behind(flags, arguments, message, started):
    with pytest.raises(SwiftMegatronError, match=message):
        started(flags, **{"train_dataset": ROWS} | arguments)
    with pytest.raises(DataError, match="a run that Python started"):
        find_in_memory("<train_dataset>")


def test_the_arguments_become_flags(started, tmp_path):
    stream = TABLE.to_iterable_dataset()
    flags = {"train_iters": 2, "metric_for_best_model": "eval_test_loss", "output_dir": tmp_path}
    config = started(flags, [stream, tmp_path], datasets.DatasetDict(test=TABLE))
    assert (config.dataset, config.val_dataset) == (["<train_dataset:0>", str(tmp_path)], ["<eval_dataset:test>"])
    assert config.streaming
    assert not started({"streaming": False}, stream).streaming
    assert not started({"train_iters": 2}, ROWS, stream).streaming


def test_the_summary_names_objects_that_become_text():
    data = prepared([row | {"gold": {(1, 2): Fraction(1, 3)}} for row in ROWS])
    assert data.train[0].columns["gold"] == {"(1, 2)": "1/3"}
    assert data.report.datasets[0].notes["Objects that a reward would get as text: Fraction in gold"] == 3


def test_every_path_flag_takes_a_path():
    names = "model ref_model critic_model output_dir tensorboard_dir chat_template system resume_from_checkpoint"
    lists = "dataset val_dataset adapters ref_adapters reward_model external_plugins new_special_tokens"
    for task, flags in (
        ("ppo", f"{names} {lists}"),
        ("grpo", "teacher_model mcore_model mcore_adapter mcore_ref_model mcore_ref_adapter"),
    ):
        as_text = TrainConfig(task=task, **dict.fromkeys(flags.split(), "a/b.txt"))
        assert TrainConfig(task=task, **dict.fromkeys(flags.split(), Path("a/b.txt"))) == as_text
        assert as_text.replace(dataset=(Path("a"), "b")).dataset == ["a", "b"]
