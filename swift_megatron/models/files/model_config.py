"""Reads `config.json`, and finds the text model in that of a vision-language model."""

import copy
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from swift_megatron.errors import ModelError
from swift_megatron.models.files.quantised import METHODS

Keys = dict[str, Any]

# Given only text, these run their text model as it is, and their logits are its last states times the head.
_PLAIN_WRAPPERS = (
    *("gemma3", "idefics3", "internvl", "kimi_k25", "lfm2_vl", "llava", "llava_next", "llava_onevision", "mistral3"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm"),
)
_PLAIN_HEAD = {"final_logit_softcapping": None, "logit_scale": 1.0, "logits_scaling": 1.0}
# These also do to the logits what their text model's own causal LM does.
_FAITHFUL_WRAPPERS = (
    *("aya_vision", "cohere2_vision", "gemma3n", "gemma4", "gemma4_unified", "llama4"),
    *("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"),
)
# Types that transformers has no causal LM for, and the type that computes the same. The three axes of Qwen's
# multimodal rope are all equal for text.
_SAME_AS = {
    "kimi_k2": "deepseek_v3",
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}


def read_config(folder: Path, flag: str, families: Collection[str], *, trust_remote_code: bool = False) -> Any:
    """The config of the model as it is once loaded, and so without a quantization_config."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import CONFIG_MAPPING, AutoConfig

    path = folder / "config.json"
    if not path.exists():
        raise ModelError(f"{flag} {folder} has no config.json. Give a model in Hugging Face format.")
    try:
        keys = dict(json.loads(path.read_bytes()))
        model_type = _SAME_AS.get(keys.get("model_type", ""), keys.get("model_type"))
        _refuse_unknown_type(path, model_type, keys, families, trust_remote_code)
        _refuse_quantisation(path, quantization_config(keys))
        # A family reads transformers' own config, even where the folder's code is trusted for its tokenizer.
        native = model_type in (*families, *_PLAIN_WRAPPERS, *_FAITHFUL_WRAPPERS) and model_type in CONFIG_MAPPING
        if model_type != keys.get("model_type"):
            config = CONFIG_MAPPING[model_type].from_dict(keys | {"model_type": model_type})
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code and not native)
    except (ValueError, TypeError, KeyError, AttributeError, ImportError, OSError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"{path} cannot be read: {cause}. Restore it from the model's source.") from None
    for each in (config, getattr(config, "text_config", None) or config):
        vars(each).pop("quantization_config", None)
    return config


def reread(config: Any, keys: Keys) -> Any:
    """A config of the same class from other keys of its config.json."""
    keys = without_quantisation(keys) | {"model_type": config.model_type}
    return type(config).from_dict(keys, name_or_path=config.name_or_path)


def is_wrapper(config: Any) -> bool:
    if getattr(config, "text_config", None) is None:
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as wrappers

    return config.model_type in wrappers


def text_model_config(config: Any) -> Any:
    """The config of a causal LM that does to text what this one's model does."""
    if config.model_type not in (*_PLAIN_WRAPPERS, *_FAITHFUL_WRAPPERS):
        return config
    from transformers import CONFIG_MAPPING

    text = copy.deepcopy(config.text_config)
    if model_type := _SAME_AS.get(text.model_type):
        keys = text.to_dict() | {"model_type": model_type}
        keys["rope_parameters"] = {key: value for key, value in text.rope_parameters.items() if "mrope" not in key}
        if model_type == "qwen3_moe":
            keys["norm_topk_prob"] = True
        text = CONFIG_MAPPING[model_type].from_dict(keys)
    if config.model_type in _PLAIN_WRAPPERS:
        text.update({key: value for key, value in _PLAIN_HEAD.items() if hasattr(text, key)})
    # Llama 4 wraps a whole causal LM, which ties its own head.
    if config.model_type != "llama4":
        text.tie_word_embeddings = bool(getattr(config, "tie_word_embeddings", False))
    for key in ("dtype", "eos_token_id", "architectures", "id2label", "label2id", "name_or_path"):
        if (value := getattr(config, key, None)) is not None:
            setattr(text, key, value)
    return text


def classifier_name(config: Any) -> str | None:
    """The class in which transformers loads a reward model with this config."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type)


def text_keys(keys: Keys) -> Keys:
    """The part of a config.json that describes its text model."""
    return keys.get("text_config") or keys


def quantization_config(keys: Keys) -> Keys:
    return keys.get("quantization_config") or text_keys(keys).get("quantization_config") or {}


def without_quantisation(keys: Keys) -> Keys:
    keys = copy.deepcopy(keys)
    for each in (keys, text_keys(keys)):
        each.pop("quantization_config", None)
    return keys


def _refuse_quantisation(path: Path, quantisation: Keys) -> None:
    if quantisation and (method := quantisation.get("quant_method")) not in METHODS:
        raise ModelError(
            f"{path} has a quantization_config of quant_method {method!r}, and only {' and '.join(METHODS)} weights "
            "can be dequantised. Use the model that it was quantised from."
        )


def _refuse_unknown_type(path: Path, model_type: Any, keys: Keys, families: Collection[str], trusted: bool) -> None:
    if model_type in (*families, *_PLAIN_WRAPPERS, *_FAITHFUL_WRAPPERS):
        return
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return
    if "AutoModelForCausalLM" in keys.get("auto_map", ()):
        if trusted:
            return
        raise ModelError(
            f"{path}: model_type {model_type!r} is defined by code in the model's folder. Read that code, and give "
            "--trust_remote_code true to run it."
        )
    if "text_config" in keys:
        raise ModelError(
            f"{path}: model_type {model_type!r} is not supported, since it may treat text otherwise than its text "
            "model does alone. Save that text model as a causal language model, and give it instead."
        )
    raise ModelError(
        f"{path}: model_type {model_type!r} is not supported, since transformers has no causal language model of "
        "that type. Use a decoder, or upgrade transformers if the model is newer than it."
    )
