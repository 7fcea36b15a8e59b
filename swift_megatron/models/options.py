"""Reads the keys of a Hugging Face config that families share, and refuses those that a family cannot obey."""

from typing import Any


class UnsupportedOption(Exception):
    """Its arguments are a key of the config, and the value that we cannot obey."""


def refuse_options(config: Any, *keys: str) -> None:
    """Raise if the config turns any of them on."""
    for key in keys:
        if value := getattr(config, key, None):
            raise UnsupportedOption(key, value)


def require_options(config: Any, **values: Any) -> None:
    """Raise if the config gives any of these keys another value."""
    for key, value in values.items():
        if getattr(config, key, value) != value:
            raise UnsupportedOption(key, getattr(config, key))


def refuse_lone_expert(config: Any, key: str, *, normalised: bool = True) -> None:
    """One chosen expert of weight 1 gives a softmax router no gradient, and Megatron refuses it."""
    if normalised and getattr(config, key) == 1:
        raise UnsupportedOption(key, 1)


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The config's `rope_parameters`: one for each type of layer, or one for all."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [each for each in parameters.values() if isinstance(each, dict)] or [parameters]


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window. Without `layer_types`, all layers have the config's."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if set(kinds) - {"full_attention", "sliding_attention"}:
        raise UnsupportedOption("layer_types", sorted(set(kinds)))
    window = getattr(config, "sliding_window", None) or None
    return [window if kind == "sliding_attention" else None for kind in kinds[: config.num_hidden_layers]]


def refuse_partial_rope(config: Any) -> None:
    """For a family whose code in transformers turns whole heads, and so ignores the factor or fails on it."""
    for rope in rope_settings(config):
        if rope.get("partial_rotary_factor", 1) != 1 and rope.get("rope_type") != "proportional":
            raise UnsupportedOption("partial_rotary_factor", rope["partial_rotary_factor"])
