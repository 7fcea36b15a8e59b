"""`--sync_ref_model`, beside TRL's trainers with their `SyncRefModelCallback`."""

import math

import pytest
import torch

from swift_megatron.config import parse_train_args
from swift_megatron.errors import UserError
from swift_megatron.tasks.setup import Setup
from tests.checkpoint.support import (
    SMALL,
    assert_same_checkpoint,
    errors_of,
    hf_tensors,
    log,
    resumable,
    run,
    stored_tensors,
)
from tests.layouts.matrix import OVERLAP
from tests.layouts.support import task_config, train_each
from tests.support.models import make_rows
from tests.support.training import assert_same_run, assert_same_tensors, make_config, train
from tests.trainers.offline.conftest import bare_policy, policy, reference  # noqa: F401
from tests.trainers.offline.runs import config_for
from tests.trainers.offline.trl_runs import assert_matches_trl, train_with_trl

SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.7}
LORA = {"tuner_type": "lora", "lora_rank": 4}
slow = pytest.mark.slow


@pytest.mark.parametrize("task", [pytest.param("dpo", marks=pytest.mark.medium), pytest.param("kto", marks=slow)])
def test_five_steps_match_trl(task, bare_policy, reference, tmp_path):  # noqa: F811
    rows = make_rows(task, 40)
    ours = train(config_for(task, bare_policy, rows, tmp_path, ref_model=reference, train_iters=5, **SYNC))
    theirs = train_with_trl(task, bare_policy, rows, reference, steps=5, **SYNC)
    assert_matches_trl(ours, theirs, ("rewards/chosen", "rewards/rejected"))
    assert_same_tensors(ours.gradients[-1], theirs.gradients[-1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(LORA | {"modules_to_save": ["lm_head"]}, marks=pytest.mark.medium, id="lora"),
        pytest.param({"torch_dtype": "bfloat16"}, marks=slow, id="bf16"),
        pytest.param(LORA | {"use_dora": True}, marks=slow, id="dora"),
    ],
)
def test_a_copied_reference_scores_as_the_policy_does(flags, tiny_model, dataset):
    copying = SYNC | {"ref_model_mixup_alpha": 1.0}
    config = make_config("dpo", tiny_model(**SMALL), dataset("dpo", 8), lr=1e-2, train_iters=4, **copying, **flags)
    losses = [line["loss"] for line in train(config, cuda=True).lines]
    assert max(losses[1::2]) < math.log(2) - 0.01
    assert losses[::2] == pytest.approx([math.log(2)] * 2, abs=1e-3)


@slow
@pytest.mark.parametrize(
    ("task", "family", "layout", "shared"),
    [
        ("dpo", "llama", {"pp": 2, "pipeline_model_parallel_layout": "E|ttt|t|L", **OVERLAP}, {}),
        ("grpo", "qwen3_moe", {"tp": 2, "sp": True, "ep": 2}, LORA),
    ],
)
def test_a_layout_equals_one_rank(task, family, layout, shared, tiny_model, dataset, on_one_rank):
    model, shared = tiny_model(family, num_hidden_layers=4), shared | SYNC | {"ref_model_sync_steps": 1}
    (actual,) = train_each([task_config(task, model, dataset, **shared, **layout)], dp=2 if "pp" in layout else 1)
    assert_same_run(actual, *on_one_rank([task_config(task, model, dataset, **shared)]))


def weights(checkpoint, role):
    prefix = f"{role}/weights/"
    return {key.removeprefix(prefix): each for key, each in stored_tensors(checkpoint).items() if prefix in key}


@slow
@pytest.mark.parametrize(("task", "flags"), [("dpo", LORA), ("grpo", {"steps_per_generation": 2})])
def test_a_stopped_run_ends_bit_identical(task, flags, tiny_model, dataset, tmp_path):
    whole, broken = (
        resumable(task, tiny_model(**SMALL), dataset(task), tmp_path / name, save_steps=2, **SYNC, **flags)
        for name in ("whole", "broken")
    )
    for config, stop_after in ((whole, None), (broken, 1), (broken, 3), (broken, None)):
        run(config, stop_after)
    assert_same_checkpoint(tmp_path / "broken/checkpoint-6", tmp_path / "whole/checkpoint-6")
    assert not weights(tmp_path / "broken/checkpoint-1", "reference")
    before, after = (tmp_path / f"whole/checkpoint-{step}" for step in (4, 6))
    old, new = weights(before, "reference"), weights(after, "reference")
    for name, trained in weights(after, "policy").items():
        torch.testing.assert_close(new[name], 0.3 * old[name] + 0.7 * trained, rtol=1e-5, atol=1e-7)
    (error,) = errors_of(broken.replace(sync_ref_model=False, train_iters=8))
    assert "its reference has moved" in error


@slow
def test_a_checkpoint_moves_from_a_listed_pipeline_to_tp(tiny_model, dataset, tmp_path):
    def config(name, **layout):
        return resumable("dpo", tiny_model(**SMALL), dataset("dpo"), tmp_path / name, **SYNC, **layout)

    whole = run(config("whole"))
    run(config("moved", pp=2, pipeline_model_parallel_layout="E|tt||L"), 3)
    moved = run(config("moved", tp=2))
    assert [line["loss"] for line in log(moved)] == pytest.approx([line["loss"] for line in log(whole)], rel=1e-4)
    assert_same_tensors(hf_tensors(moved / "checkpoint-6"), hf_tensors(whole / "checkpoint-6"))
    assert_same_tensors(*(weights(folder / "checkpoint-6", "reference") for folder in (moved, whole)))


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("dpo", {"precompute_ref_log_probs": True}, "scores the data once"),
        ("grpo", {"num_iterations": 3}, "in the middle of a rollout.*such as 3"),
        ("ppo", {"num_ppo_epochs": 4}, "in the middle of a rollout.*such as 4"),
        ("sft", {}, "does not apply"),
    ],
)
def test_flags_that_would_keep_stale_logprobs_are_refused(task, flags, message):
    with pytest.raises(UserError, match=message):
        make_config(task, "model", "rows", **SYNC, **flags)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("other", "flags", "message"),
    [
        ({"intermediate_size": 64}, {}, "differs from it in model.layers.0.mlp"),
        ({"num_hidden_layers": 1}, {}, "differs from it in type, depth"),
        ({}, LORA, "must be the starting policy"),
    ],
)
def test_a_reference_that_cannot_follow_is_refused(other, flags, message, tiny_model, dataset):
    models = {"model": tiny_model(**SMALL), "ref_model": str(tiny_model("llama", 1, **SMALL | other))}
    with pytest.raises(UserError, match=message):
        Setup.prepare(make_config("dpo", dataset=dataset("dpo"), **models, **SYNC, **flags), 1).reference()


def test_the_values_that_move_nothing_suit_every_task():
    flags = "--model m --dataset d --sync_ref_model false --ref_model_sync_steps 512 --ref_model_mixup_alpha 0.6"
    for command in ("sft", "rlhf"):
        assert not parse_train_args(command, flags.split()).config.sync_ref_model
