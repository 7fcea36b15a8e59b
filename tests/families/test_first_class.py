"""Each config in tests/support/families against transformers and PEFT, in every kind of layout."""

import pytest

from swift_megatron.models.families import read_spec
from tests.families import checks
from tests.rollout.built_in.built_in_ranks import generate
from tests.rollout.built_in.oracle import JOBS, REQUESTS, assert_follows_training, assert_logprobs_match
from tests.support.models import FAMILY_FILES
from tests.support.training import make_config

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("family", FAMILY_FILES)]


@pytest.fixture
def model(family, tiny_model):
    folder = tiny_model(family)
    assert getattr(read_spec(folder, "--model"), "hosting", None) is None
    return folder


def expert_parallel(model):
    return {"ep": 2} if read_spec(model, "--model").experts else {}


def test_one_rank(model, dataset, tmp_path):
    checks.assert_equals_transformers(model, dataset, tmp_path, micro_batch_size=4)


def test_tp2_pp2(model, dataset, tmp_path):
    checks.assert_equals_transformers(model, dataset, tmp_path, tp=2, sp=True, pp=2)


def test_vpp2(model, dataset, tmp_path):
    checks.assert_equals_transformers(model, dataset, tmp_path, pp=2, vpp=2)


def test_cp2_with_recompute(model, dataset, tmp_path):
    checks.assert_equals_transformers(model, dataset, tmp_path, cp=2, recompute_granularity="full")


def test_ep2_or_else_tp2_without_sp(model, dataset, tmp_path):
    layout = expert_parallel(model) or {"tp": 2}
    checks.assert_equals_transformers(model, dataset, tmp_path, recompute_granularity="selective", **layout)


def test_sampler(model, dataset):
    for (requests, params, _), groups in zip(JOBS, generate(model, JOBS), strict=True):
        assert_logprobs_match(model, requests, params, groups)
    config = make_config("sft", model, dataset("sft"), train_iters=2, lr=1e-2, tp=2, sp=True)
    assert_follows_training(config, [REQUESTS])


def test_resume(model, dataset, tmp_path):
    checks.assert_resumes(model, dataset, tmp_path)


def test_lora(model, dataset, tmp_path):
    checks.assert_adapter_loads_in_peft(model, dataset, tmp_path, tp=2, sp=True)


@pytest.mark.gpu
def test_cuda(model, dataset, tmp_path):
    checks.assert_equals_transformers(model, dataset, tmp_path, cuda=True, micro_batch_size=4)
    config = make_config("sft", model, dataset("sft"), train_iters=2, lr=1e-2)
    assert_follows_training(config, [REQUESTS], cuda=True)
