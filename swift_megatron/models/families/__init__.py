"""Each file here is named after a `model_type`, and its `describe` turns such a config into a `ModelSpec`."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_megatron.errors import ModelError
from swift_megatron.models.families.llama import ModelFamily
from swift_megatron.models.files.model_config import read_config
from swift_megatron.models.files.wrappers import text_model_config
from swift_megatron.models.options import UnsupportedOption
from swift_megatron.models.spec import ModelSpec

__all__ = ["FAMILIES", "ModelFamily", "describe", "read_spec", "register_model_family"]

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    name: importlib.import_module(f"{__name__}.{name}").describe for _, name, _ in pkgutil.iter_modules(__path__)
}
# The types whose description is a user's claim.
REGISTERED: set[str] = set()


def register_model_family(model_type: str, family: ModelFamily | Callable[[Any], ModelSpec]) -> None:
    """Load models whose `config.json` has this `model_type`. `family` may be a family's `describe` function."""
    FAMILIES[model_type] = family if callable(family) else family.describe
    REGISTERED.add(model_type)


def describe(config: Any) -> ModelSpec:
    """By the family's own blocks if they obey the config, and otherwise by transformers' layers."""
    config, because = text_model_config(config), None
    if config.model_type in FAMILIES:
        try:
            return FAMILIES[config.model_type](config)
        except UnsupportedOption as error:
            because = "its family does not support {} = {!r}".format(*error.args)
    from swift_megatron.models.hosted.describe import describe as host

    return host(config, because)


def read_spec(folder: Path, flag: str, *, trust_remote_code: bool = False) -> ModelSpec:
    return describe_or_refuse(read_config(folder, flag, FAMILIES, trust_remote_code=trust_remote_code), folder)


def describe_or_refuse(config: Any, folder: Path) -> ModelSpec:
    try:
        return describe(config)
    except UnsupportedOption as error:
        key, value = error.args
        raise ModelError(
            f"{folder / 'config.json'} asks for {key} = {value!r}, which is not supported. Use a model without it."
        ) from None
