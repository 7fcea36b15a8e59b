"""SmolLM3: Llama with no rope in some layers."""

from typing import Any

from swift_megatron.models.families.llama import ModelFamily, rms_norm
from swift_megatron.models.options import UnsupportedOption, refuse_partial_rope
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    refuse_partial_rope(config)
    if "sliding_attention" in config.layer_types and not config.use_sliding_window:
        # Whether such a layer slides in transformers depends on the attention kernel.
        raise UnsupportedOption("use_sliding_window", config.use_sliding_window)
    # Despite its name, `no_rope_layers` holds a 1 for each layer that has rope.
    layers = [
        layer.changed(attention={"use_rope": bool(config.no_rope_layers[index])})
        for index, layer in enumerate(ModelFamily(sliding_window=True).layers(config))
    ]
    return ModelSpec.of(config, layers, rms_norm(config, "model.norm"))
