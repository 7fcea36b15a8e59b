"""GLM-4.7-Flash: DeepSeek-V3's layers, of which the config lists the sparse ones."""

from typing import Any

from swift_megatron.models.families.deepseek_v3 import decoder, latent_attention
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    sparse = [kind == "sparse" for kind in config.mlp_layer_types[: config.num_hidden_layers]]
    return decoder(config, latent_attention(config), sparse)
