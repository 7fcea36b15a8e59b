"""Granite: Llama with a factor on the embedding, the attention scores, each residual update and the logits."""

from typing import Any

from swift_megatron.models.families.llama import ModelFamily, rms_norm
from swift_megatron.models.options import refuse_partial_rope
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    refuse_partial_rope(config)
    layers = [
        layer.changed(attention={"scale": config.attention_multiplier}, residual_scale=config.residual_multiplier)
        for layer in ModelFamily().layers(config)
    ]
    scales = {"embedding_scale": config.embedding_multiplier, "logit_scale": 1 / config.logits_scaling}
    return ModelSpec.of(config, layers, rms_norm(config, "model.norm"), **scales)
