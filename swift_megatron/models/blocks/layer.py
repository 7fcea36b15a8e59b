"""A decoder layer: attention and an MLP, each between norms and around a residual connection."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.base import ActivationSettings, Block, Divided, WeightMap
from swift_megatron.models.blocks.cache import KVSpec


@dataclass(frozen=True, kw_only=True)
class Layer(Block):
    """Its blocks have the names of the Megatron modules that they become."""

    input_layernorm: Block
    self_attention: Block
    pre_mlp_layernorm: Block
    mlp: Block
    post_self_attn_layernorm: Block | None = None
    post_mlp_layernorm: Block | None = None

    @functools.cached_property
    def blocks(self) -> dict[str, Block]:
        return {path: block for path, block in vars(self).items() if isinstance(block, Block)}

    def module_spec(self, backend: Any) -> Any:
        from swift_megatron.models.layers.decoder_layer import DecoderLayer

        specs = {path: block.module_spec(backend) for path, block in self.blocks.items()}
        return DecoderLayer.spec(specs, self.config_options())

    def config_options(self) -> dict[str, Any]:
        return {key: value for block in self.blocks.values() for key, value in block.config_options().items()}

    def weights(self) -> Iterator[WeightMap]:
        return (each for path, block in self.blocks.items() for each in block.weights_at(path))

    def divided(self) -> Iterator[Divided]:
        return (each for block in self.blocks.values() for each in block.divided())

    def cache(self) -> KVSpec | None:
        return self.self_attention.cache()

    def flops(self) -> tuple[int, int]:
        per_token, per_pair = zip(*(block.flops() for block in self.blocks.values()), strict=True)
        return sum(per_token), sum(per_pair)

    def saved_activations(self, settings: ActivationSettings) -> float:
        return sum(block.saved_activations(settings) for block in self.blocks.values())
