"""What only a GPU runs: its selection and arithmetic on a CPU, and the real thing under the `gpu` mark."""

import importlib.util

import pytest
import torch

from swift_megatron.errors import ConfigError
from swift_megatron.models.flops import peak_flops
from swift_megatron.models.grouped_experts import groups_experts
from swift_megatron.parallel.layout import Layout
from swift_megatron.trainers.setup import Setup
from tests.engine.cases import with_grouped_experts
from tests.support.training import assert_same_run, assert_same_tensors, make_config, train

HAS_TE = importlib.util.find_spec("transformer_engine") is not None


def test_grouped_experts_give_the_gradients_of_separate_ones_even_when_one_is_idle(tiny_model, dataset):
    model = tiny_model("qwen2_moe", num_experts=32)
    config = make_config("sft", model, dataset("sft"), global_batch_size=2, micro_batch_size=2, train_iters=2)
    separate = train(config)
    assert any(not gradient.any() for gradient in separate.gradients[0].values())
    assert_same_run(train(config, prepare=with_grouped_experts), separate)


@pytest.mark.parametrize(
    ("device", "dtype", "capability", "flags", "expected"),
    [
        ("cuda", torch.bfloat16, (9, 0), {}, True),
        ("cuda", torch.bfloat16, (8, 0), {}, False),
        ("cuda", torch.float16, (9, 0), {}, False),
        ("cpu", torch.bfloat16, (9, 0), {}, False),
        ("cuda", torch.bfloat16, (9, 0), {"tuner_type": "lora"}, False),
        ("cuda", torch.bfloat16, (9, 0), {"transformer_impl": "transformer_engine"}, False),
        ("cuda", torch.bfloat16, (9, 0), {"overlap_grad_reduce": True}, False),
    ],
)
def test_experts_are_grouped_only_where_that_works(device, dtype, capability, flags, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert groups_experts(make_config("sft", "model", "rows", **flags), torch.device(device), dtype) is expected


def test_fp8_pads_each_shard_of_a_pack_to_whole_blocks():
    config = make_config("sft", "model", "rows", fp8_format="e4m3", tp=2, sp=True, cp=2)
    assert Layout.of(config, 4).token_multiple == 16 * 2 * 4


def test_a_card_is_known_by_its_most_specific_name():
    cards = ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "Tesla T4")
    assert [peak_flops(card) for card in cards] == [989e12, 756e12, None]


@pytest.mark.skipif(HAS_TE, reason="Transformer Engine is installed")
def test_asking_for_a_missing_transformer_engine_gives_the_install_command():
    with pytest.raises(ConfigError, match=r"pip install .*transformer-engine"):
        Setup.prepare(make_config("sft", "model", "rows", transformer_impl="transformer_engine"), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe"])
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [({}, 0.1), ({"transformer_impl": "transformer_engine"}, 0.1), ({"fp8_format": "hybrid"}, 0.5)],
    ids=["local", "transformer_engine", "fp8"],
)
def test_half_precision_kernels_follow_fp32_on_a_cpu(family, flags, tolerance, tiny_model, dataset):
    if flags and not HAS_TE:
        pytest.skip("needs Transformer Engine")
    model = tiny_model(family, hidden_size=128, intermediate_size=128, shared_expert_intermediate_size=32)
    config = make_config("dpo", model, dataset("dpo"), micro_batch_size=4, train_iters=1)
    fast = train(config.replace(torch_dtype="bfloat16", **flags), cuda=True)
    whole = [{"all": torch.cat([g.flatten() for g in trace.gradients[0].values()])} for trace in (fast, train(config))]
    assert_same_tensors(*whole, tolerance)
