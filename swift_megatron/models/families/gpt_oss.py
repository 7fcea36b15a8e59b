"""gpt-oss: attention sinks, alternating windows, biases throughout and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from swift_megatron.models.blocks.attention import Attention
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.moe import ClampedSwiGLU, MoE
from swift_megatron.models.families.llama import ModelFamily, rms_norm
from swift_megatron.models.options import refuse_partial_rope
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    refuse_partial_rope(config)
    # Older versions of transformers declare neither key.
    clamp = ClampedSwiGLU(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))

    def changed(layer: Layer) -> Layer:
        assert isinstance(layer.self_attention, Attention) and isinstance(layer.mlp, MoE)
        experts = replace(layer.mlp, activation=clamp, bias=True, router_name="router", normalise_top_k=True)
        return replace(layer, self_attention=replace(layer.self_attention, sinks=True), mlp=experts)

    layers = [changed(layer) for layer in ModelFamily(sliding_window=True).layers(config)]
    return ModelSpec.of(config, layers, rms_norm(config, "model.norm"))
