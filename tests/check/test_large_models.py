"""The largest models, planned from configs of their published sizes and form."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import transformers

from swift_megatron.check.memory import sampler_cache_bytes
from swift_megatron.check.outline import Outline
from swift_megatron.cli.main import main
from swift_megatron.models.activations import Activations
from swift_megatron.parallel.layout import Layout
from tests.check.support import suggestions
from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import make_config

YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, **YARN},
}
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False, **YARN},
}
QWEN3_5_397B = {
    "model_type": "qwen3_5_moe",
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "qwen3_5_moe_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "hidden_size": 4096,
        "num_hidden_layers": 60,
        "mtp_num_hidden_layers": 1,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 15,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "attn_output_gate": True,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 64,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096},
}


def save_config(keys, folder):
    tiny_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(keys))
    return folder


def count_parameters(keys):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(keys)).get_text_config()
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


@pytest.fixture
def check(dataset, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(keys, words):
        given = ["--model", str(save_config(keys, tmp_path / "model")), "--dataset", str(dataset("sft"))]
        assert main(["check", *words.split(), *given]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "billions"), [(DEEPSEEK_V3, 671), (GPT_OSS_120B, 117), (QWEN3_5_397B, 396)], ids=["v3", "oss", "qwen"]
)
def test_parameters_equal_transformers_and_a_suggested_layout_fits(keys, billions, check):
    command = "--gpus 256 --gpu_memory 80 sft --global_batch_size 256 --torch_dtype bfloat16"
    shown, count = check(keys, command), count_parameters(keys)
    assert round(count / 1e9) == billions
    assert f"{count:,} parameters, all trained" in shown
    assert ("vision tower" in shown) == ("vision_config" in keys)
    assert "This fits in 80 GiB" in check(keys, f"{command} {suggestions(shown)[0]}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "elements", "fixed_bytes"),
    [
        (DEEPSEEK_V3, 61 * (512 + 64 + 512), 0),
        # Half of the layers have filled their window.
        (GPT_OSS_120B, 18 * 8 * 2 * 64, 18 * 127 * 8 * 2 * 64 * 2),
        (QWEN3_5_397B, 15 * 2 * 2 * 256, 45 * 64 * 128 * 128 * 4),
    ],
    ids=["latent", "window", "recurrent"],
)
def test_the_samplers_cache_grows_only_where_every_token_is_kept(keys, elements, fixed_bytes, dataset, tmp_path):
    """`elements` are stored for each token, and at least `fixed_bytes` for each completion of any length."""
    sizes = []
    for length in (1000, 3000):
        flags = {"max_completion_length": length, "torch_dtype": "bfloat16"}
        config = make_config("grpo", save_config(keys, tmp_path), dataset("grpo"), **flags)
        activations = Activations(Outline.of(config).source, config, Layout(), 2, on_gpu=False)
        sizes.append(sampler_cache_bytes(activations, 0, longest_prompt=0) / config.global_batch_size)
    assert sizes[1] - sizes[0] == 2000 * 2 * elements
    assert fixed_bytes <= sizes[0] - 1000 * 2 * elements <= 1.5 * fixed_bytes


@pytest.mark.slow
def test_a_new_process_plans_a_hosted_type_and_offers_it_tensor_parallelism(dataset, tmp_path):
    keys = {"model_type": "starcoder2", "hidden_size": 6144, "intermediate_size": 24576, "num_key_value_heads": 4}
    words = ["check", "--gpus", "8", "--gpu_memory", "40", "sft", "--torch_dtype", "bfloat16"]
    words += ["--model", save_config(keys, tmp_path), "--dataset", dataset("sft")]
    command = [sys.executable, "-m", "swift_megatron", *words]
    shown = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert f"{count_parameters(keys):,} parameters, all trained" in shown
    assert "Runs on transformers' layers" in shown and "--tensor_model_parallel_size" in shown
