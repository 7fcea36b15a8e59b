"""Sigmoid routers, expert biases and latent attention, beyond what every family is asked."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from swift_megatron.models.families import FAMILIES
from swift_megatron.models.layers.rope import Rope
from swift_megatron.models.layers.router import SigmoidRouter
from swift_megatron.models.options import UnsupportedOption
from tests.checkpoint import support as checkpoints
from tests.cuda.support import BF16, assert_near_fp32
from tests.families.checks import assert_adapter_loads_in_peft, assert_equals_transformers
from tests.rollout.built_in.oracle import LORA, REQUESTS, assert_follows_training
from tests.support.training import make_config, train

slow = pytest.mark.slow
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}


@pytest.mark.parametrize("normalise", [True, False])
@pytest.mark.parametrize(("groups", "top_groups", "top_k"), [(1, 1, 1), (4, 2, 4), (4, 3, 2), (2, 1, 7), (12, 5, 8)])
def test_any_ratio_of_groups_routes_as_transformers_does(groups, top_groups, top_k, normalise):
    keys = {"n_group": groups, "topk_group": top_groups, "num_experts_per_tok": top_k, "norm_topk_prob": normalise}
    theirs = DeepseekV3TopkRouter(AutoConfig.for_model("deepseek_v3", hidden_size=8, n_routed_experts=24, **keys))
    torch.manual_seed(0)
    theirs.weight.data.normal_()
    # Below 0, where masking a group with zeros would favour it.
    bias = theirs.e_score_correction_bias.normal_(-1, 0.3)
    logits, weights, experts = theirs(torch.randn(200, 8))
    settings = {"groups": groups, "top_groups": top_groups, "topk": top_k, "scale": 2.5, "normalise": normalise}
    probs, chosen = SigmoidRouter.route_freely(SimpleNamespace(expert_bias=bias, **settings), logits[:, None])
    torch.testing.assert_close(probs, torch.zeros_like(logits).scatter(1, experts, weights))
    assert chosen.equal(probs != 0)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("deepseek_v3", {"n_group": 5}),
        ("deepseek_v3", {"n_group": 12}),
        ("deepseek_v3", {"topk_group": 4}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"attention_bias": True}),
        ("deepseek_v3", {"num_key_value_heads": 2}),
        ("glm4_moe", {"hidden_act": "gelu"}),
        ("minimax_m2", {"use_routing_bias": False}),
        ("minimax_m2", {"router_jitter_noise": 0.1}),
        ("gpt_oss", {"num_experts_per_tok": 1}),
    ],
    ids=str,
)
def test_a_family_declines_a_key_that_it_does_not_obey(family, keys, tiny_model):
    config = AutoConfig.from_pretrained(tiny_model(family))
    config.update(keys)
    with pytest.raises(UnsupportedOption) as declined:
        FAMILIES[family](config)
    assert [declined.value.args] == list(keys.items())


def test_minimax_turns_its_rotary_dim_even_where_transformers_ignores_that_key():
    config = AutoConfig.for_model("minimax_m2", num_hidden_layers=1, rotary_dim=64)
    config.rope_parameters.pop("partial_rotary_factor", None)
    frequencies, _ = Rope(None, 128).frequencies(FAMILIES["minimax_m2"](config).hf_config, torch.device("cpu"))
    torch.testing.assert_close(frequencies, 5e6 ** -(torch.arange(32) / 32))


@slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gpt_oss", {"tp": 2, "sp": True, "etp": 2}),
        ("gpt_oss", {"ep": 2, "etp": 2, **OVERLAP}),
        ("deepseek_v3", {"pp": 2, "vpp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_more_layouts_equal_transformers(family, layout, tiny_model, dataset, tmp_path):
    assert_equals_transformers(tiny_model(family), dataset, tmp_path, **layout)


@slow
def test_latent_attention_under_tp_without_sp(tiny_model, dataset, tmp_path):
    model = tiny_model("deepseek_v3", num_hidden_layers=2, first_k_dense_replace=2)
    assert_equals_transformers(model, dataset, tmp_path / "full", tp=2)
    assert_adapter_loads_in_peft(model, dataset, tmp_path / "lora", tp=2)


@slow
@pytest.mark.parametrize(
    ("dp", "flags", "cuda"),
    [(1, {"tp": 2, "sp": True, **LORA}, False), pytest.param(2, LORA | OVERLAP, True, marks=pytest.mark.gpu)],
)
def test_decoding_from_the_latent_follows_an_adapter(dp, flags, cuda, tiny_model, dataset):
    model = tiny_model("deepseek_v3", num_hidden_layers=2)
    config = make_config("sft", model, dataset("sft"), lr=0.02, train_iters=2, **flags)
    assert_follows_training(config, [REQUESTS], dp, cuda)


@slow
def test_the_selection_bias_keeps_its_fp32_bits_through_a_resumed_bf16_run(tiny_model, dataset, tmp_path):
    model = tiny_model("deepseek_v3", num_hidden_layers=2)
    config = checkpoints.resumable("sft", model, dataset("sft"), tmp_path, train_iters=2, **BF16)
    for stop_after in (1, None):
        checkpoints.run(config, stop_after)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    source, saved = (checkpoints.hf_tensors(folder) for folder in (model, tmp_path / "checkpoint-2"))
    assert not source[name].equal(source[name].bfloat16().float())
    assert saved[name].dtype == torch.float32 and saved[name].equal(source[name])
    assert saved["model.layers.1.mlp.gate.weight"].dtype == torch.bfloat16


@slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "keys"),
    [("gpt_oss", {"swiglu_limit": 7.0}), ("deepseek_v3", {"n_routed_experts": 4, "n_group": 1, "topk_group": 1})],
)
def test_the_grouped_kernel_in_bf16_is_near_fp32(family, keys, tiny_model, dataset):
    # With every expert chosen, a rounding cannot send a token elsewhere.
    model = tiny_model(family, num_hidden_layers=2, num_experts_per_tok=4, **keys)
    config = make_config("sft", model, dataset("sft"), train_iters=1, micro_batch_size=4)
    assert_near_fp32(train(config.replace(**BF16), cuda=True), train(config))
