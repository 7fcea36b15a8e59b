"""Reads `config.json`."""

import copy
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from swift_megatron.errors import ModelError
from swift_megatron.models.files.quantised import METHODS
from swift_megatron.models.files.wrappers import SAME_AS

Keys = dict[str, Any]


def read_config(folder: Path, flag: str, families: Collection[str], *, trust_remote_code: bool = False) -> Any:
    """The config of the model as it is once loaded, and so without a quantization_config."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import CONFIG_MAPPING, AutoConfig

    path = folder / "config.json"
    if not path.exists():
        raise ModelError(f"{flag} {folder} has no config.json. Give a model in Hugging Face format.")
    try:
        keys = dict(json.loads(path.read_bytes()))
        model_type = SAME_AS.get(keys.get("model_type", ""), keys.get("model_type"))
        _refuse_unknown_type(path, model_type, keys, families, trust_remote_code)
        _refuse_quantisation(path, quantization_config(keys))
        # A family reads transformers' own config, even where the folder's code is trusted for its tokenizer.
        native = (model_type in families or "vision_config" in keys) and model_type in CONFIG_MAPPING
        if model_type != keys.get("model_type"):
            config = CONFIG_MAPPING[model_type].from_dict(keys | {"model_type": model_type})
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code and not native)
    except (ValueError, TypeError, KeyError, AttributeError, ImportError, OSError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"{path} cannot be read: {cause}. Restore it from the model's source.") from None
    return _dequantised(config)


def _dequantised(config: Any) -> Any:
    parts = (config, getattr(config, "text_config", None) or config)
    quantised = [vars(each).pop("quantization_config", None) for each in parts]
    if any(quantised) and not any(each.dtype for each in parts):
        import torch

        # gpt-oss declares none. bf16 holds every MXFP4 value.
        config.dtype = torch.bfloat16
    return config


def reread(config: Any, keys: Keys) -> Any:
    """A config of the same class from other keys of its config.json."""
    keys = copy.deepcopy(keys) | {"model_type": config.model_type}
    return _dequantised(type(config).from_dict(keys, name_or_path=config.name_or_path))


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
    if model_type in families:
        return
    from transformers.models.auto import modeling_auto

    wraps = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if wraps or model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return
    if "AutoModelForCausalLM" in keys.get("auto_map", ()):
        if trusted:
            return
        raise ModelError(
            f"{path}: model_type {model_type!r} is defined by code in the model's folder. Read that code, and give "
            "--trust_remote_code true to run it."
        )
    raise ModelError(
        f"{path}: model_type {model_type!r} is not supported, since transformers has no causal language model of "
        "that type. Use a decoder, or upgrade transformers if the model is newer than it."
    )
