"""The main jobs through the CUDA branch, each against the CPU's numbers."""

import math

import pytest

from tests.checkpoint import support as checkpoints
from tests.cuda.support import BF16, BF16_TOLERANCE, assert_near_fp32
from tests.layouts.support import task_config, train_each
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_run, assert_same_tensors, make_config, trace_on_rank, train

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow
SHORT = {"train_iters": 2, "micro_batch_size": 4}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2, "pp": 2, "sp": True}, pytest.param({}, marks=slow), pytest.param({"cp": 2} | OVERLAP, marks=slow)],
    ids=["tp-pp-sp", "one-rank", "cp-overlap"],
)
@pytest.mark.medium
def test_kto_and_dpo_in_bf16(layout, tiny_model, dataset, on_one_rank):
    configs = [task_config(task, tiny_model("qwen3"), dataset, **SHORT) for task in ("kto", "dpo")]
    split = [task_config(each.task, each.model, dataset, **SHORT, **BF16, **layout) for each in configs]
    for trace, exact, first in zip(train_each(split, cuda=True), on_one_rank(configs), (0.5, math.log(2)), strict=True):
        assert_near_fp32(trace, exact)
        assert trace.lines[0]["loss"] == pytest.approx(first, abs=5e-3)


@pytest.mark.parametrize(
    ("layout", "shared"),
    [
        ({"ep": 2}, {}),
        pytest.param({}, {}, marks=slow),
        pytest.param({"ep": 2} | OVERLAP, {}, marks=slow),
        pytest.param({"etp": 2}, {"tuner_type": "lora", "lora_rank": 4}, marks=slow),
        pytest.param({}, {"tuner_type": "lora"}, marks=slow),
    ],
    ids=["ep", "one-rank", "ep-overlap", "etp-lora", "lora"],
)
@pytest.mark.medium
def test_experts_in_bf16(layout, shared, tiny_model, dataset, on_one_rank):
    # With every expert chosen, a rounding cannot send a token elsewhere.
    model, flags = tiny_model("qwen2_moe", num_experts_per_tok=4, num_hidden_layers=2), SHORT | shared
    [trace] = train_each([task_config("sft", model, dataset, **flags, **BF16, **layout)], cuda=True)
    assert_near_fp32(trace, *on_one_rank([task_config("sft", model, dataset, **flags)]))


def trace_with_graphs(config):
    import torch

    replay, replays = torch.cuda.CUDAGraph.replay, []
    torch.cuda.CUDAGraph.replay = lambda graph: (replays.append(1), replay(graph))[1]
    return trace_on_rank(config), len(replays)


def test_grpo_samples_with_graphs_and_trains_as_a_cpu_does(tiny_model, dataset):
    model = tiny_model("qwen3", num_hidden_layers=2)
    config = make_config("grpo", model, dataset("grpo"), beta=0.1, max_completion_length=24, **SHORT)
    [(trace, replays)] = run_ranks(1, trace_with_graphs, config, cuda=True)
    assert replays > 24
    assert_same_run(trace, train(config))


@pytest.mark.parametrize("task", ["sft", "dpo", "grpo"])
@slow
def test_both_branches_agree_in_fp32_and_bf16(task, tiny_model, dataset, on_one_rank):
    config = task_config(task, tiny_model("qwen3"), dataset, **SHORT)
    exact, *_ = on_one_rank([config])
    full, half = train_each([config, config.replace(**BF16)], cuda=True)
    assert_same_run(full, exact)
    assert_same_tensors(half.gradients[0], exact.gradients[0], BF16_TOLERANCE)


@pytest.mark.medium
def test_a_resumed_run_ends_where_an_unbroken_cpu_run_does(tiny_model, dataset, tmp_path):
    model = tiny_model("qwen3", **checkpoints.SMALL)
    on_cuda, on_cpu = (
        checkpoints.resumable("dpo", model, dataset("dpo"), tmp_path / name, train_iters=4, micro_batch_size=8)
        for name in ("cuda", "cpu")
    )
    for stop_after in (2, None):
        run_ranks(1, checkpoints.run_on_rank, on_cuda, stop_after, cuda=True)
    checkpoints.run(on_cpu)
    for line, expected in zip(checkpoints.log(tmp_path / "cuda"), checkpoints.log(tmp_path / "cpu"), strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)
    actual, expected = (checkpoints.stored_tensors(tmp_path / name / "checkpoint-4") for name in ("cuda", "cpu"))
    # Moments are far smaller than weights, so each kind is compared by itself.
    for kind in ("/weights/", "/exp_avg/", "/exp_avg_sq/"):
        assert_same_tensors(*({key: each[key] for key in each if kind in key} for each in (actual, expected)), 1e-3)
