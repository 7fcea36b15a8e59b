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


def register_model_family(model_type: str, family: ModelFamily) -> None:
    """Load models whose `config.json` has this `model_type`."""
    FAMILIES[model_type] = family.describe


def describe(config: Any) -> ModelSpec:
    if config.model_type not in FAMILIES:
        # transformers reads a Mistral config that lists its layers' types as another family.
        raise UnsupportedOption("layer_types", sorted(set(getattr(config, "layer_types", None) or ())))
    return FAMILIES[config.model_type](config)


def read_spec(folder: Path, flag: str, *, trust_remote_code: bool = False) -> ModelSpec:
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    path = folder / "config.json"
    if not path.exists():
        raise ModelError(f"{flag} {folder} has no config.json. Give a model in Hugging Face format.")
    try:
        keys = dict(json.loads(path.read_bytes()))
        if (model_type := keys.get("model_type")) not in FAMILIES:
            problem = "also reads images, which is not supported" if "vision_config" in keys else "is not supported"
            raise ModelError(f"{path}: model_type {model_type!r} {problem}. Use a model of {', '.join(FAMILIES)}.")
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
