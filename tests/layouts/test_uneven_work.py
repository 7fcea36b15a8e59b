"""Filler, short steps and idle experts keep every rank in step and change no number."""

import numpy as np
import pytest
import torch

from swift_megatron.engine.scoring import Forward
from swift_megatron.utils.metrics import mean, total
from tests.layouts.matrix import OVERLAP, ROUTED
from tests.layouts.support import task_config, train_each
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_run, make_config, start_trainer


def force_filler(trainer):
    plan = trainer.pipeline.plan

    def with_filler(step_batch):
        first, *rest = plan(step_batch)
        return [first, [], *rest]

    trainer.pipeline.plan = with_filler


def count_rows_beside_filler(trainer):
    force_filler(trainer)
    step_loss = trainer.step_loss

    def counting(batch, loss, metrics=None):
        ones = batch.tensor([1.0] * len(batch.samples))
        return step_loss(
            batch, loss, (metrics or {}) | {"one": mean(ones), "rows": total(ones), "passes": total(batch.tensor(1))}
        )

    trainer.step_loss = counting


def test_filler_is_in_no_mean_and_no_sum(tiny_model, dataset):
    config = make_config("sft", tiny_model(), dataset("sft"), micro_batch_size=4, train_iters=1)
    (line,) = train_each([config], change=count_rows_beside_filler)[0].lines
    assert (line["passes"], line["one"], line["rows"]) == (3, 1.0, 8)


@pytest.mark.parametrize(
    "tasks", [("ppo",), pytest.param(("sft", "dpo", "kto", "grpo", "rm", "orpo"), marks=pytest.mark.slow)], ids="-".join
)
@pytest.mark.medium
def test_filler_changes_no_metric_and_no_gradient(tasks, tiny_model, dataset):
    flags = {"micro_batch_size": 4, "train_iters": 2, **ROUTED}
    configs = [task_config(task, tiny_model("qwen3_moe"), dataset, **flags) for task in tasks]
    for filled, plain in zip(train_each(configs, change=force_filler), train_each(configs), strict=True):
        assert_same_run(filled, plain, tolerance=0)


def outputs_without_and_with_filler(config):
    trainer = start_trainer(config)
    step_batch = trainer.next_step_batch()

    def outputs():
        scored = trainer.pipeline.compute_token_values(trainer.policy.chunks, step_batch, "score", Forward.logprobs)
        return [each.token_values["score"] for each in scored.completions]

    plain = outputs()
    force_filler(trainer)
    return plain, outputs()


def test_per_sample_outputs_hold_only_real_rows(tiny_model, dataset):
    config = make_config("sft", tiny_model(), dataset("sft"), micro_batch_size=4)
    plain, filled = run_ranks(1, outputs_without_and_with_filler, config)[0]
    assert len(filled) == 8 and all(each.min() < 0 for each in filled)
    np.testing.assert_equal(filled, plain)


@pytest.mark.parametrize(
    ("dp", "layout"),
    [
        (2, {"ep": 2, **OVERLAP}),
        pytest.param(2, {"pp": 2, "vpp": 2, "etp": 2}, marks=pytest.mark.slow),
        pytest.param(2, {"cp": 2, "ep": 4, "max_tokens_per_microbatch": 48}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_five_rows_on_two_replicas_with_idle_experts(dp, layout, tiny_model, dataset, on_one_rank):
    model = tiny_model("qwen3_moe", num_experts=16)
    flags = {"global_batch_size": 4, "num_train_epochs": 1, "micro_batch_size": 2, **ROUTED}
    (baseline,) = on_one_rank([make_config("sft", model, dataset("sft", 5), **flags)])
    assert len(baseline.lines) == 2
    assert any(".experts." in name and not torch.any(grad) for name, grad in baseline.gradients[-1].items())
    assert_same_run(train_each([make_config("sft", model, dataset("sft", 5), **flags, **layout)], dp)[0], baseline)
