"""A model, adapter or layout that cannot work is refused by name, without ranks and before any weight is read."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.families import FAMILIES, describe
from swift_megatron.models.files.tensor_files import TensorFiles
from swift_megatron.models.options import UnsupportedOption
from swift_megatron.parallel.layout import Layout
from swift_megatron.tasks.setup import Setup
from tests.models.support import changed
from tests.support.training import make_config

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def prepare(dataset, monkeypatch):
    monkeypatch.setattr(TensorFiles, "read", lambda *args: pytest.fail("a weight was read"))
    return lambda model, world=1, **flags: Setup.prepare(make_config("sft", model, dataset("sft"), **flags), world)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"model_type": "vit"}, "model_type 'vit' is not supported"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq'"),
        ("llama", {"hidden_size": "wide"}, "config.json cannot be read.*hidden_size"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "config.json cannot be read.*factor"),
        ("llama", {"intermediate_size": 64}, r"down_proj.weight has shape \(32, 48\), not \(32, 64\)"),
        ("llama", {"num_hidden_layers": 3}, "holds the tensor model.layers.3.input_layernorm.weight"),
        ("llama", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}, "lacks the tensor score"),
        ("gemma3_text", {"attention_bias": True}, "lacks the tensor .*k_proj.bias"),
    ],
)
def test_a_config_that_we_cannot_obey_is_refused_by_name(family, keys, message, prepare, tiny_model, tmp_path):
    with pytest.raises(ModelError, match=message):
        prepare(changed(tiny_model(family), tmp_path / "model", **keys))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mistral", "attention_bias", True),
        ("qwen3", "mlp_bias", True),
        ("llama", "hidden_act", "gelu"),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "num_key_value_heads", 3),
        ("qwen3", "layer_types", ["linear_attention"] * 32),
        ("mixtral", "router_jitter_noise", 0.1),
        ("mixtral", "num_experts_per_tok", 1),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "gelu"),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "vocab_size_per_layer_input", 100),
        ("gemma4_text", "num_kv_shared_layers", 27),
    ],
)
def test_a_family_names_the_key_that_it_cannot_obey(family, key, value):
    with pytest.raises(UnsupportedOption) as error:
        FAMILIES[family](AutoConfig.for_model(family, **{key: value}))
    assert error.value.args[0] == key


def test_a_missing_unmapped_or_cut_tensor_is_an_error(prepare, tiny_model, tmp_path):
    path = changed(tiny_model(), tmp_path / "model") / "model.safetensors"
    tensors, norm = load_file(tiny_model() / path.name), "model.norm.weight"
    save_file({name: tensor for name, tensor in tensors.items() if name != norm}, path)
    with pytest.raises(ModelError, match=f"lacks the tensor {norm}"):
        prepare(path.parent)
    save_file(tensors | {"model.norm.bias": torch.ones(32)}, path)
    with pytest.raises(ModelError, match="holds the tensor model.norm.bias"):
        prepare(path.parent)
    save_file(tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, path)
    assert prepare(path.parent).source.architecture.tied
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="model.safetensors is cut short"):
        prepare(path.parent)


@pytest.mark.parametrize(
    ("family", "world", "flags", "message"),
    [
        ("llama", 3, {"tp": 2}, "multiple of 2 processes, but there are 3.*NPROC_PER_NODE=2.*one of 1, 3"),
        ("llama", 4, {"tp": 4}, "size 4 does not divide the model's 2 key-value groups. Use 1, 2"),
        ("llama", 5, {"pp": 5}, "size 5 cannot hold the model's 4 layers.*at most 4 stages"),
        ("llama", 2, {"pp": 2, "vpp": 3}, "pipeline_model_parallel_size 2 with --virtual_pipeline.* 3 cannot hold"),
        ("llama", 2, {"pp": 2, "decoder_first_pipeline_num_layers": 4}, "first_pipeline_num_layers 4 cannot hold"),
        ("llama", 3, {}, "--global_batch_size 8 is not a multiple.*--global_batch_size 6 or 9"),
        ("llama", 2, {"ep": 2}, "--expert_model_parallel_size above 1 needs a --model with experts"),
        ("llama", 1, {"moe_aux_loss_coeff": 0.1}, "--moe_aux_loss_coeff needs a --model with experts"),
        ("mixtral", 2, {"ep": 4}, "--expert_model_parallel_size 4 needs a multiple of 4 processes"),
        ("mixtral", 8, {"ep": 8}, "does not divide the model's 4 experts. Use 1, 2, 4"),
        ("mixtral", 2, {"tp": 2}, "--tensor_model_parallel_size 2 .* needs --sequence_parallel true"),
    ],
)
def test_a_layout_that_does_not_fit_names_sizes_that_would(family, world, flags, message, prepare, tiny_model):
    with pytest.raises(ConfigError, match=message):
        prepare(tiny_model(family), world, **flags)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", {"target_modules": ["q_proj", "c_attn"]}, "--target_modules c_attn matches no.*q_proj.*linear_qkv"),
        ("llama", {"target_modules": ["all-linear", "all-router"]}, "all-router matches no"),
        ("llama", {"target_modules": ["embed_tokens"]}, "embed_tokens matches no linear"),
        ("llama", {"target_regex": "q_proj"}, "--target_regex q_proj matches no.*whole name"),
        ("llama", {"modules_to_save": ["classifier"]}, "--modules_to_save classifier matches no"),
        ("llama", {"modules_to_save": ["q_proj"]}, "--modules_to_save trains .*q_proj.weight but not .*k_proj"),
        ("llama", {"target_modules": ["lm_head"], "modules_to_save": ["lm_head"]}, "only modules that are trained"),
        ("llama", {"main_grads_dtype": "bf16", "use_precision_aware_optimizer": True}, "needs --torch_dtype bfloat16"),
        ("llama", {"lora_dtype": "float16"}, "--lora_dtype float16 cannot work with weights in float32"),
        ("mixtral", {"target_modules": ["linear_fc1"]}, "--target_modules adapts a part of .*w1, w3 and w2"),
        ("mixtral", {"target_modules": ["w1", "w2"]}, "PEFT cannot load"),
        ("mixtral", {"target_regex": r".*experts\.0\.w2"}, "--target_regex adapts a part of"),
        ("mixtral", {"modules_to_save": ["w2"]}, "PEFT cannot store for an expert"),
    ],
)
def test_lora_flags_that_cannot_apply_are_refused(family, flags, message, prepare, tiny_model):
    with pytest.raises(ConfigError, match=message):
        prepare(tiny_model(family), tuner_type="lora", **flags)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "lacks the tensor .*q_proj.lora_magnitude_vector"),
        ({"lora_bias": True}, {}, "lora_bias = True"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights = 'pissa'"),
        ({"ensure_weight_tying": True}, {}, "ensure_weight_tying"),
        ({"rank_pattern": {"q_proj": 4}}, {}, r"lora_A.weight has shape \(2, 32\), not \(4, 32\)"),
        ({"rank_pattern": {"q_proj": 0}}, {}, "cannot be read .0 is no rank"),
        ({"alpha_pattern": {"(": 4}}, {}, "cannot be read"),
        ({"alpha_pattern": ["q_proj"]}, {}, "cannot be read"),
        ({"peft_type": "IA3"}, {}, "peft_type = 'IA3'"),
        ({"r": None}, {}, "--adapters: .*adapter_config.json cannot be read"),
        ({"r": 4}, {}, r"lora_A.weight has shape \(2, 32\), not \(4, 32\)"),
        ({}, {f"{QUERY}.lora_B.weight": None}, "lacks the tensor .*q_proj.lora_B.weight"),
        ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(2, 9)}, "holds .*lora_embedding_A"),
    ],
)
def test_an_adapter_that_we_cannot_reproduce_is_refused_by_name(keys, tensors, message, prepare, tiny_model, tmp_path):
    tensors = {f"{QUERY}.lora_A.weight": torch.ones(2, 32), f"{QUERY}.lora_B.weight": torch.ones(32, 2)} | tensors
    save_file(
        {name: each for name, each in tensors.items() if each is not None}, tmp_path / "adapter_model.safetensors"
    )
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4} | keys))
    with pytest.raises(ModelError, match=message):
        prepare(tiny_model(), adapters=[str(tmp_path)])


def test_an_adapter_given_as_the_model_is_pointed_to_its_flag(prepare, tiny_model, tmp_path):
    shutil.copy(tiny_model() / "config.json", tmp_path / "adapter_config.json")
    with pytest.raises(ModelError, match="holds a LoRA adapter.*Give it as --adapters"):
        prepare(tmp_path)


def test_fp8_refuses_a_delta_net_whose_share_of_rows_misses_its_blocks():
    sizes = {"hidden_size": 5120, "linear_num_value_heads": 48, "num_attention_heads": 24, "num_key_value_heads": 4}
    spec = describe(AutoConfig.for_model("qwen3_5_text", **sizes))
    spec.check_layout(Layout(world=2, tp=2, fp8_rows=16))
    with pytest.raises(ConfigError, match="has 4120 with --tensor_model_parallel_size 4"):
        spec.check_layout(Layout(world=4, tp=4, fp8_rows=16))
