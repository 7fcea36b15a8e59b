"""Each patch is also exercised by the layout tests, which fail without it."""

import pytest
import torch

from tests.engine import cases
from tests.models import oracle
from tests.models.support import reference_on_rank
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_tensors, make_config

slow = pytest.mark.slow


@pytest.mark.parametrize(("device_type", "reached"), [("cpu", {"megatron"}), ("cuda", set())])
def test_stand_ins_reach_only_megatron_and_only_on_a_cpu(device_type, reached):
    assert run_ranks(1, cases.adapt_and_compare, device_type) == [([], reached)]


def test_importing_the_package_adapts_nothing():
    from megatron.core.pipeline_parallel import schedules

    import swift_megatron.training.loop  # noqa: F401

    assert schedules.torch is torch


@pytest.mark.parametrize(
    ("mkl", "tp"), [(False, 1), pytest.param(True, 1, marks=slow), pytest.param(False, 2, marks=slow)]
)
@pytest.mark.slow
def test_a_model_wide_enough_for_the_chosen_products_has_the_gradients_of_transformers(mkl, tp, tiny_model, dataset):
    shape = {"hidden_size": 384, "intermediate_size": 600, "num_hidden_layers": 1, "vocab_size": 5000}
    folder = tiny_model(initializer_range=0.03, **shape)
    flags = {"micro_batch_size": 16, "global_batch_size": 32, "train_iters": 1, "tp": tp, "sp": tp > 1}
    config = make_config("sft", folder, dataset("sft", 32), **flags)
    result, calls = run_ranks(tp, cases.run_with_products_by, mkl, config)[0]
    model = oracle.load(folder, torch.float64)
    loss = -oracle.logprobs(model, result.steps[0]).mean()
    loss.backward()
    assert result.trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_tensors(result.trace.gradients[0], oracle.gradients(model))
    assert (calls > 0) != mkl


def test_a_wide_reference_scores_a_pack_of_few_tokens_as_transformers_does(tiny_model, dataset):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
    folder = tiny_model(initializer_range=0.05, **shape)
    config = make_config("dpo", folder, dataset("dpo"), micro_batch_size=1, train_iters=1)
    _, samples, reference, *_ = run_ranks(1, reference_on_rank, config)[0]
    oracle.assert_gives(oracle.load(folder), samples, reference)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_the_whole_gradient_of_a_frequent_token(dtype):
    assert run_ranks(1, cases.gradient_of_a_frequent_token, dtype, 4096) == [[32, 4128, 32]]
