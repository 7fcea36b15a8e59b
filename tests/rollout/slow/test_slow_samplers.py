"""Hosted models that the KV cache cannot serve sample what transformers would, and what the fast sampler would."""

import dataclasses

import numpy as np
import pytest

from swift_megatron.rollout.engines.built_in.sampler import BuiltInSampler
from swift_megatron.rollout.engines.create import built_in_sampler
from swift_megatron.rollout.engines.slow.rerun import RerunSampler
from tests.rollout.built_in.built_in_ranks import load_model, on_ranks, through_second_even_id, token_lists
from tests.rollout.built_in.oracle import REQUESTS, WARM, assert_logprobs_match
from tests.support.shrunken import save_shrunken
from tests.support.training import make_config, train

pytestmark = pytest.mark.slow
FILTERED = dataclasses.replace(WARM, top_k=20, repetition_penalty=1.3, stop_length=through_second_even_id)


def _fast_and_rerun(config):
    model = load_model(config)
    engines = BuiltInSampler(model, 64), RerunSampler(model, config)
    return [[engine.generate(REQUESTS, params) for params in (WARM, FILTERED)] for engine in engines]


@pytest.mark.parametrize("layout", [{"tp": 2, "sp": True, "cp": 2}, {"pp": 2, "vpp": 2, "dp": 2}])
def test_rerunning_draws_the_fast_samplers_tokens(layout, tiny_model):
    flags = {"sampler_max_sequences": 5, "max_tokens_per_microbatch": 32}
    for fast, rerun in on_ranks(_fast_and_rerun, tiny_model("mistral"), **layout, **flags):
        assert list(map(token_lists, rerun)) == list(map(token_lists, fast))
    assert_logprobs_match(tiny_model("mistral"), REQUESTS, WARM, rerun[0])


def _chosen_and_rerun(config, fault=None):
    model = load_model(config)
    if fault:
        fault(model)
    engine = built_in_sampler(model, config)
    groups = engine.generate(REQUESTS, WARM)
    return getattr(engine, "uses_cache", None), groups, RerunSampler(model, config).generate(REQUESTS, WARM)


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("bloom", {"dp": 2, "sampler_max_sequences": 3}),
        ("mamba", {}),
        ("lfm2", {}),
        ("lfm2", {"pp": 2}),
        pytest.param("lfm2", {"cuda": True}, marks=pytest.mark.gpu),
    ],
)
def test_a_hosted_model_samples_as_transformers_scores(model_type, flags, tmp_path):
    model = save_shrunken(tmp_path, model_type)
    for uses_cache, groups, rerun in on_ranks(_chosen_and_rerun, model, **flags):
        assert uses_cache is (None if "pp" in flags else True)
        assert token_lists(groups) == token_lists(rerun)
    assert_logprobs_match(model, REQUESTS, WARM, groups)


def forget_the_past(model):
    def without_cache(_, args, kwargs):
        return args, kwargs | {"past_key_values": None}

    model.chunks[0].hf_model.register_forward_pre_hook(without_cache, with_kwargs=True)


def test_a_wrong_cache_is_given_up(tmp_path):
    model = save_shrunken(tmp_path, "lfm2")
    uses_cache, groups, _ = on_ranks(_chosen_and_rerun, model, forget_the_past)[0]
    assert uses_cache is False
    assert_logprobs_match(model, REQUESTS, WARM, groups)


def test_grpo_with_lora_is_the_same_with_the_cache_and_on_two_stages(dataset, tmp_path):
    flags = {"tuner_type": "lora", "train_iters": 2, "lr": 1e-2}
    model = save_shrunken(tmp_path, "lfm2")
    cached, rerun = (train(make_config("grpo", model, dataset("grpo"), pp=pp, **flags)).lines for pp in (1, 2))
    for key in ("reward", "grad_norm"):
        np.testing.assert_allclose([line[key] for line in cached], [line[key] for line in rerun], rtol=1e-3)
    assert all(line["grad_norm"] > 0 for line in cached)
