import math

import pytest
import torch

from tests.engine import cases
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_tensors, make_config, train


def replayed(trace, optimizer_of, clip):
    """The weights that torch's own optimizer reaches from the trainer's gradients."""
    weights = {name: tensor.clone() for name, tensor in trace.initial.items()}
    groups = [
        {
            "params": [tensor for tensor in weights.values() if (tensor.dim() > 1) == decays],
            "weight_decay": 0.5 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = optimizer_of(groups)
    for gradients in trace.gradients:
        for name, tensor in weights.items():
            tensor.grad = gradients[name].clone()
        torch.nn.utils.clip_grad_norm_(weights.values(), clip)
        optimizer.step()
    return {name: tensor - trace.initial[name] for name, tensor in weights.items()}


def adam(groups):
    return torch.optim.AdamW(groups, lr=1e-2, betas=(0.8, 0.9), eps=1e-4)


def sgd(groups):
    return torch.optim.SGD(groups, lr=1e-2, momentum=0.7)


ADAM = {"adam_beta1": 0.8, "adam_beta2": 0.9}
HALF_MOMENTS = {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}


@pytest.mark.parametrize(
    ("flags", "oracle", "tolerance"),
    [
        (ADAM, adam, 1e-4),
        # bf16 keeps 8 bits of each moment.
        (ADAM | HALF_MOMENTS, adam, 2**-7),
        ({"optimizer": "sgd", "sgd_momentum": 0.7}, sgd, 1e-3),
    ],
    ids=["adam", "bf16 moments", "sgd"],
)
def test_updates_are_torchs_with_clipping_and_no_decay_on_norms(flags, oracle, tolerance, tiny_model, dataset):
    flags = flags | {"lr": 1e-2, "weight_decay": 0.5, "clip_grad": 0.7, "micro_batch_size": 8}
    trace = train(make_config("sft", tiny_model("qwen2"), dataset("sft"), **flags))
    assert all(line["grad_norm"] > 0.7 for line in trace.lines)
    moved = {name: tensor - trace.initial[name] for name, tensor in trace.weights.items()}
    assert_same_tensors(moved, replayed(trace, oracle, 0.7), tolerance)


@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_moments_are_stored_as_and_where_asked(cuda, tiny_model, dataset):
    config = make_config(
        "sft", tiny_model(), dataset("sft"), optimizer_cpu_offload=True, micro_batch_size=8, **HALF_MOMENTS
    )
    assert run_ranks(1, cases.moment_dtypes, config, cuda=cuda) == [{(torch.bfloat16, torch.bfloat16, "cpu")}]


def test_a_non_finite_gradient_on_one_stage_reaches_no_weight(tiny_model, dataset):
    config = make_config("sft", tiny_model(), dataset("sft"), pp=2, micro_batch_size=4)
    for skipped_norm, unchanged, next_norm in run_ranks(2, cases.poisoned_step, config):
        assert skipped_norm is None
        assert unchanged
        assert 0 < next_norm < math.inf


@pytest.mark.medium
def test_an_overflow_in_the_experts_lowers_the_dense_weights_loss_scale_too(tiny_model, dataset):
    config = make_config("sft", tiny_model("qwen3_moe"), dataset("sft"), ep=2, torch_dtype="float16")
    for first, (dense, experts) in run_ranks(2, cases.scales_after_an_experts_overflow, config):
        assert dense == experts < first


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"lr_decay_style": "cosine", "lr_warmup_fraction": 0.4, "min_lr": 2e-4}, [0, 0.5, 1, 0.8, 0.4]),
        ({"lr_decay_style": "linear", "lr_decay_iters": 2}, [1, 0.5, 0, 0, 0]),
        ({"lr_decay_style": "cosine", "lr_warmup_iters": 10}, [0, 0.1, 0.2, 0.3, 0.4]),
    ],
)
def test_learning_rate_schedules(flags, expected, tiny_model, dataset):
    config = make_config("sft", tiny_model(), dataset("sft"), train_iters=5, global_batch_size=1, **flags)
    assert run_ranks(1, cases.learning_rates, config)[0] == pytest.approx([1e-3 * factor for factor in expected])


def test_metrics_reduce_by_count_over_ranks_that_hold_different_keys(tiny_model, dataset):
    lines = run_ranks(2, cases.uneven_metrics, make_config("sft", tiny_model(), dataset("sft")))
    assert lines == [{"mean": 5.0, "max": 11.0, "min": 1.0, "rank0": 4.0, "rank1": 11.0}] * 2
