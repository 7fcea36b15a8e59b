import itertools
from pathlib import Path
from statistics import fmean

import pytest

from tests.rollout.asynchronous.support import lines
from tests.support.training import make_config

PLUGIN = str(Path(__file__).with_name("plugin.py"))
SAMPLES = "eval_completions.jsonl"
GENERATE = {"predict_with_generate": True, "reward_funcs": ["quarter"], "max_completion_length": 5}
_TIMED = ("time", "per_second", "speed", "memory")


def configure(task, model, rows, held_out, folder, **flags):
    """Two steps, each with an evaluation."""
    defaults = {"external_plugins": [PLUGIN], "output_dir": str(folder), "train_iters": 2, "eval_steps": 1}
    defaults |= {"val_dataset": list(map(str, held_out)), "save_strategy": "no", "micro_batch_size": 4}
    if task in ("grpo", "ppo"):
        defaults["reward_funcs"] = ["quarter"]
    return make_config(task, model, rows, **defaults | flags)


def by_prompt(rows):
    return [list(own) for _, own in itertools.groupby(rows, lambda row: (row["dataset"], row["row"]))]


def counted_pass_rate(rows, k):
    """The share of all k-subsets of a prompt's completions that hold a pass, averaged over the scored prompts."""
    prompts = [own for own in by_prompt(rows) if any(row["reward"] is not None for row in own)]
    return fmean(
        fmean(any((row["reward"] or 0) >= 1 for row in subset) for subset in itertools.combinations(own, k))
        for own in prompts
    )


def assert_log_follows_from_samples(config, dataset=None, prefix="eval_"):
    evaluations = [line for line in lines(config) if "eval_loss" in line]
    saved = [row for row in lines(config, SAMPLES) if dataset in (None, row["dataset"])]
    assert evaluations and sorted({row["step"] for row in saved}) == [line["step"] for line in evaluations]
    for line in evaluations:
        rows, k = [row for row in saved if row["step"] == line["step"]], config.num_generations_eval
        assert {len(own) for own in by_prompt(rows)} == {k}
        rewards = [row["reward"] for row in rows if row["reward"] is not None]
        assert line[f"{prefix}reward"] == pytest.approx(fmean(rewards), abs=1e-12)
        for size in (1, k):
            assert line[f"{prefix}pass@{size}"] == pytest.approx(counted_pass_rate(rows, size), abs=1e-12)


def untimed(config, keep=lambda key: True):
    return [
        {key: value for key, value in line.items() if keep(key) and not any(word in key for word in _TIMED)}
        for line in lines(config)
    ]
