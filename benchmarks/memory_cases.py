"""The models and runs of the memory benchmark. Their shapes need many bytes for few FLOPs."""

from pathlib import Path
from typing import Any, NamedTuple


def _sizes(hidden: int, ffn: int, layers: int, heads: int, groups: int, vocab: int) -> dict[str, Any]:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    return dict(zip(names.split(), (hidden, ffn, layers, heads, groups, vocab), strict=True))


_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
_LATENT = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
_DELTA = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
# A `model_type` and the keys of its config.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "tiny": ("llama", _sizes(32, 64, 2, 2, 2, 512)),
    "wide": ("llama", _sizes(1024, 2816, 6, 16, 4, 16384)),
    "deep": ("llama", _sizes(256, 768, 16, 4, 2, 4096)),
    "many words": ("qwen2", _sizes(768, 1024, 2, 12, 4, 151936) | {"tie_word_embeddings": True}),
    "many heads": ("qwen3", _sizes(128, 256, 4, 16, 4, 4096) | {"head_dim": 128}),
    "windowed": ("gemma3_text", _sizes(256, 768, 12, 4, 2, 4096) | {"head_dim": 64, "sliding_window": 64}),
    "experts": ("qwen3_moe", _sizes(256, 512, 12, 4, 2, 4096) | _EXPERTS | {"num_experts": 32, "head_dim": 64}),
    "latent": (
        "deepseek_v3",
        _sizes(256, 768, 12, 4, 4, 4096)
        | _EXPERTS
        | _LATENT
        | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    ),
    "recurrent": ("qwen3_5_text", _sizes(256, 512, 12, 4, 2, 4096) | _DELTA | {"head_dim": 64}),
    "vision": ("idefics3", _sizes(256, 768, 8, 4, 2, 4096)),
    "sinks": (
        "gpt_oss",
        _sizes(192, 192, 12, 6, 2, 8192) | {"head_dim": 64, "num_local_experts": 16, "num_experts_per_tok": 2},
    ),
    "mixtral": ("mixtral", _sizes(512, 1024, 6, 8, 2, 8192) | {"num_local_experts": 8}),
    "phi": ("phi3", _sizes(320, 1280, 10, 5, 5, 32064)),
    "olmo": ("olmo3", _sizes(640, 2048, 10, 10, 10, 24000) | {"sliding_window": 128}),
}
IMAGE_EDGE = 384


class Case(NamedTuple):
    """A micro-batch has `rows` rows, and each of their prompts and answers about `prompt` and `answer` tokens."""

    task: str
    model: str
    dtype: str
    rows: int
    prompt: int
    answer: int
    flags: dict[str, Any] = {}
    ranks: int = 1
    micro_batches: int = 1


FP32, BF16, FP16 = "float32", "bfloat16", "float16"
LORA = {"tuner_type": "lora"}
TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
PP, CP, EP = {"pipeline_model_parallel_size": 2}, {"context_parallel_size": 2}, {"expert_model_parallel_size": 2}
RECOMPUTE, NO_RECOMPUTE = {"recompute_granularity": "full"}, {"recompute_granularity": "none"}

# What a process needs for no model to speak of.
BASELINE = Case("sft", "tiny", FP32, 1, 8, 8)
# The estimate was corrected with these in view.
STUDIED = {
    "weights": Case("sft", "wide", FP32, 1, 32, 32),
    "activations": Case("sft", "deep", FP32, 16, 128, 128, NO_RECOMPUTE),
    "half": Case("sft", "deep", BF16, 40, 128, 128),
    "attention": Case("sft", "many heads", BF16, 64, 64, 64, RECOMPUTE),
    "embedding": Case("sft", "many words", BF16, 1, 64, 32, {"overlap_grad_reduce": True}, 2, 2),
    "replicas": Case("sft", "wide", FP32, 1, 32, 32, {}, 2),
    "dpo-tp": Case("dpo", "wide", BF16, 2, 64, 64, TP, 2),
    "dpo-lora": Case("dpo", "deep", BF16, 12, 128, 128, LORA),
    "kto-pp": Case("kto", "windowed", FP32, 10, 128, 128, PP, 2, 2),
    "rm-cp": Case("rm", "deep", BF16, 32, 128, 128, CP, 2),
    "experts-ep": Case("sft", "experts", BF16, 12, 128, 128, EP, 2),
    "latent": Case("dpo", "latent", FP32, 8, 128, 128),
    "recurrent": Case("sft", "recurrent", FP32, 16, 128, 128),
    "vision": Case("sft", "vision", FP32, 8, 32, 32, {"freeze_vit": False, "vit_gradient_checkpointing": False}),
    "grpo": Case("grpo", "deep", FP32, 32, 256, 96, {"beta": 0.04}),
    "ppo": Case("ppo", "wide", BF16, 4, 32, 16),
    "gkd": Case("gkd", "wide", BF16, 4, 64, 64, {"lmbda": 0.0}),
}
# These were first run after the last change to the estimate.
FRESH = {
    "long-row": Case("sft", "phi", FP32, 1, 1024, 2048),
    "mixtral-tp": Case("sft", "mixtral", BF16, 4, 64, 64, TP, 2),
    "simpo-lora": Case("simpo", "sinks", FP32, 6, 96, 96, LORA),
    "dpo-cp": Case("dpo", "olmo", FP32, 1, 96, 96, CP | RECOMPUTE, 2),
    "kto-fp16": Case("kto", "phi", FP16, 10, 192, 32),
    "grpo-pp": Case("grpo", "olmo", BF16, 8, 192, 12, PP, 2, 2),
}


def save_model(name: str, folder: Path) -> None:
    """Random bf16 weights, and a tokenizer that gives each digit a token."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.support.tokenizer import tiny_tokenizer

    torch.manual_seed(0)
    model_type, keys = MODELS[name]
    if model_type == "idefics3":
        return _save_vision_model(keys, folder)
    # With every id in the tokenizer, a sampled completion seldom ends early.
    tokenizer = tiny_tokenizer(size=min(keys["vocab_size"], 16384))
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(model_type, **keys, **ids)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _save_vision_model(text: dict[str, Any], folder: Path) -> None:
    import json

    import torch
    from transformers import AutoModelForImageTextToText

    from tests.vision.families.idefics3 import save

    config = save(folder, **text, max_position_embeddings=8192)
    tower = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 8, "num_attention_heads": 3}
    config.vision_config.update(tower | {"image_size": IMAGE_EDGE, "patch_size": 16})
    sizes = {"size": {"longest_edge": IMAGE_EDGE}, "max_image_size": {"longest_edge": IMAGE_EDGE}}
    tokens = {"image_seq_len": (IMAGE_EDGE // 16 // config.scale_factor) ** 2}
    for name, changes in (("preprocessor_config.json", sizes), ("processor_config.json", tokens)):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
