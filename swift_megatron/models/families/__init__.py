"""Each file here is named after a `model_type`, and its `describe` turns such a config into a `ModelSpec`."""

import importlib
import json
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_megatron.errors import ModelError
from swift_megatron.models.families.llama import ModelFamily
from swift_megatron.models.spec import ModelSpec, UnsupportedOption

__all__ = ["FAMILIES", "ModelFamily", "describe", "read_spec", "register_model_family"]

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    name: importlib.import_module(f"{__name__}.{name}").describe for _, name, _ in pkgutil.iter_modules(__path__)
}
# The types whose description is a user's claim.
REGISTERED: set[str] = set()


def register_model_family(model_type: str, family: ModelFamily) -> None:
    """Load models whose `config.json` has this `model_type`."""
    FAMILIES[model_type] = family.describe
    REGISTERED.add(model_type)


def describe(config: Any) -> ModelSpec:
    """By the family's own blocks if they obey the config, and otherwise by transformers' layers."""
    if config.model_type in FAMILIES:
        return FAMILIES[config.model_type](config)
    from swift_megatron.models.hosted.describe import describe as host

    return host(config)


def read_spec(folder: Path, flag: str, *, trust_remote_code: bool = False) -> ModelSpec:
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    path = folder / "config.json"
    if not path.exists():
        raise ModelError(f"{flag} {folder} has no config.json. Give a model in Hugging Face format.")
    try:
        keys = dict(json.loads(path.read_bytes()))
        _refuse_unknown_type(path, keys, trust_remote_code)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (ValueError, TypeError, KeyError, OSError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"{path} cannot be read: {cause}. Restore it from the model's source.") from None
    try:
        return describe(config)
    except UnsupportedOption as error:
        key, value = error.args
        raise ModelError(
            f"{path} asks for {key} = {value!r}, which is not supported. Use a model without it."
        ) from None


def _refuse_unknown_type(path: Path, keys: dict[str, Any], trust_remote_code: bool) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

    model_type = keys.get("model_type")
    text_type = (keys.get("text_config") or {}).get("model_type")
    if any(name in FAMILIES or name in CAUSAL for name in (model_type, text_type)):
        return
    if "AutoModelForCausalLM" not in keys.get("auto_map", ()):
        raise ModelError(
            f"{path}: model_type {model_type!r} is not supported, since transformers has no causal language model of "
            "that type. Use a decoder, or upgrade transformers if the model is newer than it."
        )
    if not trust_remote_code:
        raise ModelError(
            f"{path}: model_type {model_type!r} is defined by code in the model's folder. Read that code, and give "
            "--trust_remote_code true to run it."
        )
