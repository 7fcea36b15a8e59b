"""What the small Qwen models have in common."""

import json

from transformers import AutoConfig

from tests.support.models import FAMILY_FILES, text_sizes
from tests.vision.support import vision_tokenizer

TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
# Heads have 8 pairs, and a low base makes each of them turn visibly.
_ROPE = {"rope_type": "default", "rope_theta": 50.0}
_SECTIONED = {"hidden_size": 64, "rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_INTERLEAVED = {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
_TABLE = _TOWER | {"num_position_embeddings": 16}
_DEEPSTACK = _TABLE | {"depth": 4, "deepstack_visual_indexes": [0, 1, 2]}
# A type -> its processor, its text model's keys and its tower's.
_MODELS = {
    "qwen2_vl": ("Qwen2VLProcessor", _SECTIONED, {"embed_dim": 16, "hidden_size": 64}),
    "qwen2_5_vl": (
        "Qwen2_5_VLProcessor",
        _SECTIONED | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 3},
        _TOWER | {"out_hidden_size": 64, "window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ("Qwen3VLProcessor", _INTERLEAVED | {"tie_word_embeddings": True}, _DEEPSTACK),
    "qwen3_vl_moe": ("Qwen3VLProcessor", _INTERLEAVED | _EXPERTS, _DEEPSTACK),
    "qwen3_5": ("Qwen3VLProcessor", FAMILY_FILES["qwen3_5_text"], _TABLE),
    "qwen3_5_moe": ("Qwen3VLProcessor", FAMILY_FILES["qwen3_5_moe_text"], _TABLE),
}


def save(model_type, folder, **options):
    """A token covers 8 x 8 pixels, and an image has up to 16 tokens."""
    processor, text, tower = _MODELS[model_type]
    tokenizer = vision_tokenizer("<|vision_start|><|image_pad|><|vision_end|>", list(TOKENS.values()))
    tokenizer.save_pretrained(folder)
    images = {
        "processor_class": processor,
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 64, "longest_edge": 1024},
        "patch_size": 4,
        "merge_size": 2,
        "temporal_patch_size": 2,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    text = json.loads(json.dumps(text_sizes(tokenizer) | text | options))
    return AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 4} | tower,
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in TOKENS.items()},
    )


def extra_inputs(config, ids):
    return {"mm_token_type_ids": (ids == config.image_token_id).int()}
