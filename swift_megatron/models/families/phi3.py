"""Phi-3 and Phi-4: Mistral with fused projections, partial rope and dropout on the residual updates."""

from typing import Any

from swift_megatron.models.families.llama import ModelFamily, rms_norm
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    # transformers reads `embd_pdrop` and never applies it, so it has no effect here either.
    attention = {"fused_qkv": True, "window": config.sliding_window}
    layers = [
        layer.changed(attention=attention, mlp={"fused_gate_up": True}, residual_dropout=config.resid_pdrop)
        for layer in ModelFamily().layers(config)
    ]
    return ModelSpec.of(config, layers, rms_norm(config, "model.norm"))
