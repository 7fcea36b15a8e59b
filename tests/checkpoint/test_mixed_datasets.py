"""Whole runs on datasets that are mixed by weight, and evaluated one by one."""

import json
from pathlib import Path

import pytest

from tests.checkpoint.support import SMALL, assert_same_checkpoint, errors_of, log, resumable, run, state
from tests.support.models import make_rows, write_rows


@pytest.fixture
def mixed(tiny_model, tmp_path):
    def config(task, name, **flags):
        sizes = {"small": 3, "large": 17}
        files = [str(write_rows(tmp_path / f"{n}.jsonl", make_rows(task, size, size))) for n, size in sizes.items()]
        flags = {"interleave_prob": [0.25, 0.75], "val_dataset": files, "eval_steps": 3} | flags
        made = resumable(task, tiny_model("llama", **SMALL), files[0], tmp_path / name, **flags)
        return made.model_copy(update={"dataset": files})

    return config


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        pytest.param("sft", {"packing": True, "max_length": 128}, marks=pytest.mark.medium),
        pytest.param("dpo", {"streaming": True}, marks=pytest.mark.slow),
        pytest.param("grpo", {"stopping_strategy": "all_exhausted", "log_completions": True}, marks=pytest.mark.slow),
    ],
)
def test_a_mix_resumes_exactly_and_is_the_same_in_another_layout(mixed, task, flags):
    whole = run(mixed(task, "whole", **flags), dp=2)
    for stop in (2, None):
        broken = run(mixed(task, "broken", **flags), stop, dp=2)
    assert_same_checkpoint(broken / "checkpoint-6", whole / "checkpoint-6")
    assert log(broken) == [pytest.approx(line, rel=1e-12, abs=1e-15) for line in log(whole)]
    assert {"eval_loss", "eval_small_loss", "eval_large_loss"} <= log(whole)[-1].keys()
    assert log(run(mixed(task, "one rank", **flags))) == [
        pytest.approx(each, rel=1e-3, abs=1e-5) for each in log(whole)
    ]
    if task == "grpo":
        rows = map(json.loads, (whole / "completions.jsonl").read_text().splitlines())
        assert [Path(row["dataset"]).stem for row in rows].count("small") == 3 * 4


@pytest.mark.medium
def test_a_dataset_chooses_the_best_checkpoint_and_another_mix_cannot_resume_it(mixed):
    flags = {"metric_for_best_model": "small_loss", "save_steps": 3}
    changes = [{}, {"interleave_prob": [0.5, 0.5]}, {"interleave_prob": []}, {"stopping_strategy": "all_exhausted"}]
    configs = [mixed("sft", "run", **flags | each) for each in changes]
    trained, weights, unmixed, strategy = errors_of(*configs)

    folder = Path(configs[0].output_dir)
    losses = [line["eval_small_loss"] for line in log(folder) if "eval_loss" in line]
    assert trained is None and state(folder / "checkpoint-6")["loop"]["best_value"] == min(losses) < max(losses)
    assert "--interleave_prob 0.25 0.75, and cannot resume with 0.5 0.5" in weights
    assert "--interleave_prob 0.25 0.75, and cannot resume" in unmixed
    assert "--stopping_strategy first_exhausted, and cannot resume with all_exhausted" in strategy
