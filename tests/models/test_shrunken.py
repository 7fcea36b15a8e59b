import pytest
import torch
from transformers import AutoConfig

from swift_megatron.models.shrunken import CannotShrink, count_parameters, random_model, shrunken_config
from swift_megatron.verify.type_configs import causal_lm_types, default_config


def test_every_kind_of_layer_stays_and_so_do_shared_keys():
    config = AutoConfig.for_model("gemma4_text", num_kv_shared_layers=12)
    small = shrunken_config(config)
    assert small.layer_types == ["sliding_attention", "full_attention"] * 2 + ["full_attention"]
    assert small.num_kv_shared_layers == 3 and small.sliding_window < 16


def test_layer_indices_follow_the_layers_that_stay():
    small = shrunken_config(AutoConfig.for_model("qwen3_moe", mlp_only_layers=[9, 10], attention_dropout=0.1))
    assert (small.num_hidden_layers, small.mlp_only_layers, small.attention_dropout) == (4, [2], 0)


@pytest.mark.parametrize(("heads", "groups"), [(64, 8), (32, 32), (28, 4), (9, 3), (40, 10), (16, 1), (71, 71)])
@pytest.mark.parametrize("multiple", [1, 3, 4, 8])
def test_heads_stay_divisible_and_grouped(heads, groups, multiple):
    config = AutoConfig.for_model(
        "llama", hidden_size=128 * heads, num_attention_heads=heads, num_key_value_heads=groups
    )
    small = shrunken_config(config, multiple=multiple)
    pairs = (heads, small.num_attention_heads), (groups, small.num_key_value_heads)
    assert all(after % size == 0 for before, after in pairs for size in (2, multiple) if before % size == 0)
    assert small.num_attention_heads % small.num_key_value_heads == 0
    assert (small.num_attention_heads > small.num_key_value_heads) == (heads > groups)


def test_a_large_model_is_refused_without_being_allocated():
    with pytest.raises(CannotShrink, match="6,738,415,616 parameters"):
        random_model(AutoConfig.for_model("llama"))


def test_the_model_follows_from_its_seed_and_has_no_neutral_tensor():
    config, state = shrunken_config(AutoConfig.for_model("qwen2")), torch.get_rng_state()
    first, again, other = (random_model(config, seed).state_dict() for seed in (1, 1, 2))
    assert torch.get_rng_state().equal(state)
    assert all(each.equal(again[name]) and not each.equal(other[name]) for name, each in first.items())


@pytest.mark.slow
def test_nearly_every_type_shrinks():
    failed = []
    for model_type in causal_lm_types():
        try:
            assert count_parameters(shrunken_config(default_config(model_type))) < 10_000_000
        except Exception:
            failed.append(model_type)
    assert len(failed) < 0.05 * len(causal_lm_types()), failed
