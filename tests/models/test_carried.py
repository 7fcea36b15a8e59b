"""Gemma 4's shared keys and per-layer inputs keep their gradients across pipeline cuts and recompute."""

import pytest

from swift_megatron.errors import ConfigError
from swift_megatron.models.families import read_spec
from swift_megatron.tasks.setup import Setup
from tests.families import checks
from tests.rollout.built_in.oracle import REQUESTS, assert_follows_training
from tests.support.training import make_config

slow = pytest.mark.slow
FULL = {"recompute_granularity": "full"}


@slow
@pytest.mark.parametrize(
    "flags",
    [
        {"pp": 2, "vpp": 2, "tp": 2, **FULL},
        {"pp": 2, "decoder_first_pipeline_num_layers": 1, "overlap_grad_reduce": True},
        {"recompute_method": "uniform", "recompute_num_layers": 5, **FULL},
        {"recompute_method": "block", "recompute_num_layers": 3, **FULL},
    ],
    ids="-".join,
)
def test_gradients_equal_transformers(flags, tiny_model, dataset, tmp_path):
    checks.assert_equals_transformers(tiny_model("gemma4_text"), dataset, tmp_path, **flags)


@slow
def test_an_adapter_learns_behind_frozen_embeddings(tiny_model, dataset, tmp_path):
    checks.assert_adapter_loads_in_peft(tiny_model("gemma4_text"), dataset, tmp_path, pp=2, **FULL)


@slow
def test_a_later_stage_samples_from_the_keys_that_it_receives(tiny_model, dataset):
    config = make_config("sft", tiny_model("gemma4_text"), dataset("sft"), train_iters=2, lr=1e-2, pp=2, vpp=2)
    assert_follows_training(config, [REQUESTS])


def test_shared_keys_are_cached_once(tiny_model):
    spec = read_spec(tiny_model("gemma4_text"), "--model")
    assert list(spec.caches(range(5))) == [0, 1]
    assert list(spec.caches([3, 4])) == [1]


def test_per_layer_embeddings_refuse_new_tokens_that_they_have_no_rows_for(tiny_model, dataset):
    added = [f"<new{index}>" for index in range(40)]
    with pytest.raises(ConfigError, match="per-layer embeddings have 301 and cannot grow"):
        Setup.prepare(make_config("sft", tiny_model("gemma4_text"), dataset("sft"), new_special_tokens=added), 1)
