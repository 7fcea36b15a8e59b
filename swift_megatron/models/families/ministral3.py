"""Ministral 3: Mistral with queries that grow with their position."""

from typing import Any

from swift_megatron.models.families.llama import ModelFamily, rms_norm
from swift_megatron.models.options import UnsupportedOption, refuse_partial_rope
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    refuse_partial_rope(config)
    scaling = {
        key: config.rope_parameters.get(key) for key in ("llama_4_scaling_beta", "original_max_position_embeddings")
    }
    for key, value in scaling.items():
        if value is None:
            raise UnsupportedOption(key, value)
    # The window serves every layer, whatever `layer_types` says.
    attention = {"query_scaling": tuple(scaling.values()), "window": config.sliding_window}
    layers = [layer.changed(attention=attention) for layer in ModelFamily().layers(config)]
    return ModelSpec.of(config, layers, rms_norm(config, "model.norm"))
