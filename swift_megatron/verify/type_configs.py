"""A config for each causal-LM type of the installed transformers."""

import copy
from typing import Any

_CONVOLUTIONS = {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8}
_EXPERTS = {"num_experts_per_tok": 6, "n_routed_experts": 64, "n_shared_experts": 2, "first_k_dense_replace": 1}
_INDEXER = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [24, 20, 20]}
# What these types' defaults leave out, without which no model can be built, or a hybrid has one kind of layer.
_NEEDED: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8.0, "kv_n_heads": 8}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "emu3": {"vocabulary_map": {"<image>": 5, "<|extra_200|>": 6}},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "attention", "mamba"] * 8},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
}


def causal_lm_types() -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def default_config(model_type: str) -> Any:
    """The type's defaults, as a decoder where it may also be an encoder."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(model_type, **copy.deepcopy(_NEEDED.get(model_type, {})))
    if getattr(config, "is_decoder", None) is False:
        config.is_decoder = True
    return config
