"""Finds the text model in the config of a vision-language model, which wraps it."""

import copy
from typing import Any

from swift_megatron.errors import ModelError

# Given only text, each runs its text model as it is. The value says whether its logits are the bare product of the
# last states and the head; otherwise it treats them as the text model's own causal LM does.
KNOWN_WRAPPERS = dict.fromkeys(("gemma4", "qwen3_5", "qwen3_5_moe"), False) | dict.fromkeys(
    ("gemma3", "idefics3", "llava", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), True
)
_BARE_HEAD = {"final_logit_softcapping": None, "logit_scale": 1.0, "logits_scaling": 1.0}
# Types that transformers has no causal LM for, and the type that computes the same. The three axes of Qwen's
# multimodal rope are all equal for text.
SAME_AS = {
    "kimi_k2": "deepseek_v3",
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
_TOLERANCE = 1e-4


def is_wrapper(config: Any) -> bool:
    if getattr(config, "text_config", None) is None:
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def text_model_config(config: Any) -> Any:
    """The config of a causal LM that does to text what this one's model does."""
    if not is_wrapper(config):
        return config
    if config.model_type in KNOWN_WRAPPERS:
        return _unwrapped(config, bare_head=KNOWN_WRAPPERS[config.model_type])
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return config
    return _unwrapped(config, bare_head=has_bare_head(config))


def has_bare_head(config: Any) -> bool:
    """Compares shrunken copies of a wrapper and of its text model, and refuses a wrapper that differs otherwise."""
    import torch

    from swift_megatron.models.shrunken import random_model, shrunken_config

    cause = "a shrunken copy gives other logits than its text model does alone"
    try:
        small = shrunken_config(config)
        wrapper, ids = random_model(small), torch.arange(20, 60)[None]
        with torch.no_grad():
            expected = wrapper(input_ids=ids).logits
            for bare_head in (False, True):
                text = random_model(_unwrapped(small, bare_head=bare_head))
                text.get_decoder().load_state_dict(wrapper.get_decoder().state_dict())
                text.get_output_embeddings().load_state_dict(wrapper.get_output_embeddings().state_dict())
                if _is_tied(text) == _is_tied(wrapper) and (text(ids).logits - expected).abs().max() < _TOLERANCE:
                    return bare_head
    except Exception as error:  # transformers' code for a type can fail in any way.
        cause = f"it cannot be compared with its text model alone ({' '.join(str(error).split())[:200]})"
    raise ModelError(
        f"model_type {config.model_type!r} cannot be trained as text: {cause}. Save its text model as a causal "
        "language model, and give that instead."
    )


def _is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def _unwrapped(config: Any, *, bare_head: bool) -> Any:
    from transformers import CONFIG_MAPPING

    text = copy.deepcopy(config.text_config)
    if model_type := SAME_AS.get(text.model_type):
        keys = text.to_dict() | {"model_type": model_type}
        keys["rope_parameters"] = {key: value for key, value in text.rope_parameters.items() if "mrope" not in key}
        if model_type == "qwen3_moe":
            keys["norm_topk_prob"] = True
        text = CONFIG_MAPPING[model_type].from_dict(keys)
    if bare_head:
        text.update({key: value for key, value in _BARE_HEAD.items() if hasattr(text, key)})
    # The wrapper owns the head.
    text.tie_word_embeddings = bool(getattr(config, "tie_word_embeddings", False))
    for key in ("dtype", "eos_token_id", "architectures", "id2label", "label2id", "name_or_path"):
        if (value := getattr(config, key, None)) is not None:
            setattr(text, key, value)
    return text
