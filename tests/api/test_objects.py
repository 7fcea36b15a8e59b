"""Whole runs on datasets and rewards in memory. Each script calls `train` several times in one process."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch.distributed as dist

from swift_megatron.launch.cluster import free_port
from swift_megatron.rewards.orm import ORM
from tests.api.scripts import bare, column, outcome
from tests.support.models import make_rows
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.medium


def train_on_each_form(config, file):
    rows = make_rows("dpo")
    table = datasets.Dataset.from_list(rows)
    forms = [
        file,
        rows,
        table,
        table.to_iterable_dataset(),
        table.to_pandas(),
        [rows[:10], table.select(range(10, 24))],
    ]
    return [outcome(config, each, each) for each in forms]


def test_every_form_of_a_dataset_trains_as_its_file_does(tiny_model, dataset, tmp_path):
    config = bare("dpo", tiny_model(), tmp_path, add_version=True, metric_for_best_model="loss")
    ((from_file, *others),) = run_ranks(1, train_on_each_form, config, dataset("dpo"))
    assert len(set(column(from_file))) == 3
    for lines in others:
        assert column(lines) == column(from_file)
        assert column(lines, "eval_loss") == pytest.approx(column(from_file, "eval_loss"), rel=1e-6)


def evaluate_apart_and_together(config):
    rows = make_rows("sft")
    parts = {"short": rows[::4], "long": datasets.Dataset.from_list(rows[3::4])}
    return outcome(config, rows, parts), {name: outcome(config, rows, part) for name, part in parts.items()}


def test_each_dataset_of_a_dict_has_its_own_keys(tiny_model, tmp_path):
    config = bare("sft", tiny_model(), tmp_path, add_version=True, train_iters=1)
    ((together, apart),) = run_ranks(1, evaluate_apart_and_together, config)
    for name, lines in apart.items():
        assert together[-1][f"eval_{name}_loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-6)


def resume_with_same_and_other_rows(config):
    rows, other = make_rows("sft"), make_rows("sft")
    other[20]["completion"][0]["content"] += "a"
    unbroken = outcome(config.replace(output_dir=config.output_dir + "-whole"), rows)
    outcome(config.replace(train_iters=1), rows)
    resuming = config.replace(resume_from_checkpoint="auto")
    return unbroken, outcome(resuming, other), outcome(resuming, datasets.Dataset.from_list(rows))


def test_a_resume_takes_the_same_rows_and_refuses_others_despite_the_cache(tiny_model, tmp_path):
    config = bare("sft", tiny_model(), tmp_path / "run", save_strategy="steps", load_from_cache_file=True)
    ((unbroken, refusal, resumed),) = run_ranks(1, resume_with_same_and_other_rows, config)
    assert "the data or its tokens changed" in refusal
    assert column(resumed) == column(unbroken)
    assert json.loads((tmp_path / "run/args.json").read_text())["dataset"] == ["<train_dataset>"]


def scaled(completions, weight, factor, **_):
    return [factor * each for each in weight]


async def awaited(prompts, completions, completion_ids):
    return [len(each[0]["content"]) for each in prompts]


class Constant:
    def __call__(self, completions, **_):
        return [5.0] * len(completions)


class TextOnly(ORM):
    def __call__(self, texts, **_):
        return [float(isinstance(each, str)) for each in texts]


def train_with_each_kind_of_reward(config):
    rows = [row | {"weight": index} for index, row in enumerate(make_rows("grpo"))]
    lambdas = [lambda completions, value=value, **_: [value] * len(completions) for value in (1.0, 2.0)]
    rewards = [*lambdas, functools.partial(scaled, factor=3), awaited, Constant(), TextOnly, TextOnly(), "format"]
    failed = outcome(config, [{"prompt": []}, *rows], reward_funcs=lambda weight, **_: [1 / (w - 1) for w in weight])
    lines = outcome(config.replace(reward_weights=[1, 0, 0, 0, 2, 0, 0, 0]), rows, reward_funcs=rewards)
    return failed, lines, outcome(config, rows, reward_funcs="<scaled>"), outcome(config, rows, reward_funcs="scaled")


def test_callables_of_every_kind_are_rewards_for_one_call(tiny_model, tmp_path):
    config = bare("grpo", tiny_model(), tmp_path, add_version=True, train_iters=1)
    ((failed, (line,), *later),) = run_ranks(1, train_with_each_kind_of_reward, config)
    # The row before it is dropped, which does not shift its index.
    assert "The reward lambda failed on train_dataset[2]: ZeroDivisionError" in failed
    length = sum(len(row["prompt"][0]["content"]) for row in make_rows("grpo")[:2]) / 2
    means = {
        "lambda": 1,
        "lambda_2": 2,
        "scaled": 1.5,
        "awaited": length,
        "Constant": 5,
        "TextOnly": 1,
        "TextOnly_2": 1,
    }
    assert {name: line[f"rewards/{name}/mean"] for name in means} == means
    assert (line["rewards/Format/mean"], line["reward"]) == (0, 11)
    assert "Give it to train()" in later[0]
    assert "not a known reward" in later[1]


def train_apart_then_together(config):
    rows, own = make_rows("sft"), make_rows("sft", seed=dist.get_rank())
    return outcome(config, own), outcome(config, rows, own), outcome(config, rows)


def test_ranks_with_other_rows_are_refused(tiny_model, dataset, tmp_path):
    config = bare("sft", tiny_model(), tmp_path / "two")
    (alone,) = run_ranks(1, outcome, config.replace(output_dir=tmp_path / "one"), dataset("sft"))
    for training, validation, together in run_ranks(2, train_apart_then_together, config):
        assert "Rank 1 has other training rows than rank 0" in training
        assert "Rank 1 has other validation rows than rank 0" in validation
        assert column(together) == pytest.approx(column(alone), rel=1e-5)


def stream_rows_that_differ_late(config):
    """Past the first rows, which alone are read before training."""

    def stream(last):
        rows = make_rows("sft", 1) * 260 + make_rows("sft", 60, seed=last)
        return datasets.Dataset.from_list(rows).to_iterable_dataset()

    apart = outcome(config.replace(output_dir=config.output_dir + "-apart"), stream(dist.get_rank()))
    unbroken = outcome(config.replace(output_dir=config.output_dir + "-whole"), stream(0))
    outcome(config.replace(train_iters=1), stream(0))
    config = config.replace(resume_from_checkpoint="auto")
    return apart, outcome(config, stream(1)), outcome(config, stream(0)), unbroken


def test_a_stream_is_compared_between_ranks_and_at_a_resume(tiny_model, tmp_path):
    flags = {"save_strategy": "steps", "dataset_shuffle": True, "global_batch_size": 32, "micro_batch_size": 16}
    config = bare("sft", tiny_model(num_hidden_layers=2), tmp_path / "run", train_iters=2, **flags)
    apart, changed, resumed, unbroken = run_ranks(2, stream_rows_that_differ_late, config)[0]
    assert "Rank 1 has other streamed rows" in apart
    assert "The streamed rows differ" in changed
    assert column(resumed) == column(unbroken)


SCRIPT = """
import os, sys
from swift_megatron import TrainConfig
from tests.api.scripts import outcome
from tests.support.models import make_rows

config, rank = TrainConfig.model_validate_json(sys.argv[1]), int(os.environ["RANK"])
own = make_rows("sft", seed=rank)
assert "Rank 1 has other training rows" in outcome(config, own)
first, second = (outcome(config, make_rows("sft")) for _ in range(2))
assert first[-1]["loss"] == second[-1]["loss"]
"""


@pytest.mark.slow
def test_a_script_under_torchrun_trains_again_after_a_refusal_and_a_run(tiny_model, tmp_path):
    config = bare("sft", tiny_model(num_hidden_layers=2), tmp_path, add_version=True, ddp_timeout=120)
    (tmp_path / "script.py").write_text(SCRIPT)
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    script = [tmp_path / "script.py", config.model_dump_json(exclude_unset=True)]
    variables = {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *launch, *script], check=True, env=os.environ | variables, timeout=600)
    assert len(list(tmp_path.glob("v*/logging.jsonl"))) == 2
