"""Transformer Engine and FP8: the choices around them on any machine, and their kernels on a card."""

import importlib.util
import os
import subprocess
import sys

import pytest

from swift_megatron.errors import ConfigError
from swift_megatron.models.flops import peak_flops
from swift_megatron.models.layers.fp8 import check_card, fp8_options
from swift_megatron.parallel.layout import Layout
from swift_megatron.tasks.setup import Setup
from tests.checkpoint import support as checkpoints
from tests.cuda.support import BF16, BF16_TOLERANCE, assert_near_fp32
from tests.support.cards import require_card
from tests.support.training import make_config, train

HAS_TE = importlib.util.find_spec("transformer_engine") is not None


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


@pytest.mark.parametrize(
    ("recipe", "capability", "remedy"),
    [
        ("mxfp8", (9, 0), "Blackwell.*Use --fp8_recipe tensorwise"),
        ("blockwise", (8, 9), "Hopper.*Use --fp8_recipe tensorwise"),
        ("tensorwise", (8, 0), "Ada.*Leave out --fp8_format"),
    ],
)
def test_a_recipe_is_refused_on_a_card_too_old_for_it(recipe, capability, remedy):
    config = make_config("sft", "model", "rows", fp8_format="e4m3", fp8_recipe=recipe)
    with pytest.raises(ConfigError, match=remedy):
        check_card(config, capability)
    check_card(config, (10, 0))
    check_card(config.replace(fp8_format=None), capability)


def test_scales_are_tensorwise_by_default_and_always_in_a_frozen_model():
    config = make_config("dpo", "model", "rows", fp8_format="hybrid")
    recipes = [
        fp8_options(each, trainable=trainable)["fp8_recipe"]
        for each in (config, config.replace(fp8_recipe="delayed"))
        for trainable in (True, False)
    ]
    assert recipes == ["tensorwise", "tensorwise", "delayed", "tensorwise"]


@pytest.mark.slow
def test_a_cpu_trains_where_transformer_engine_and_apex_are_installed(tiny_model, dataset, tmp_path):
    jobs = {"dense": ("dpo", "qwen3", {}), "experts": ("sft", "qwen2_moe", {"torch_dtype": "bfloat16"})}
    jobs["sampled"] = "grpo", "llama", {"torch_dtype": "float16", "use_distributed_optimizer": False}
    configs = [
        make_config(task, tiny_model(family), dataset(task), train_iters=2, output_dir=str(tmp_path / name), **flags)
        for name, (task, family, flags) in jobs.items()
    ]
    command = [sys.executable, "-m", "tests.cuda.absent_kernels"]
    command += [config.model_dump_json(exclude_unset=True) for config in configs]
    result = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    for name, config in zip(jobs, configs, strict=True):
        plain = checkpoints.run(config.replace(output_dir=str(tmp_path / f"{name}-plain")))
        assert checkpoints.log(tmp_path / name)[0] == pytest.approx(checkpoints.log(plain)[0], rel=1e-3, abs=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe"])
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    # Four times the epsilon of e4m3. A zeroed tensor is off by 1.
    [({"transformer_impl": "transformer_engine"}, BF16_TOLERANCE), ({"fp8_format": "hybrid"}, 4 * 2.0**-3)],
    ids=["bf16", "fp8"],
)
def test_its_kernels_follow_fp32_on_a_cpu_tensor_by_tensor(family, flags, tolerance, tiny_model, dataset):
    require_card("transformer_engine")
    experts = {"num_experts_per_tok": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    model = tiny_model(family, hidden_size=128, intermediate_size=128, initializer_range=0.03, **experts)
    config = make_config("dpo", model, dataset("dpo"), micro_batch_size=4, train_iters=1)
    assert_near_fp32(train(config.replace(**BF16, **flags), cuda=True), train(config), tolerance)
