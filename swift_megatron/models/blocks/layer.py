"""A decoder layer: attention and an MLP, each between norms and around a residual connection."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from swift_megatron.models.blocks.attention import Attention
from swift_megatron.models.blocks.base import ActivationSettings, Block, Divided, WeightMap
from swift_megatron.models.blocks.cache import KVSpec


@dataclass(frozen=True, kw_only=True)
class Layer(Block):
    """Its blocks have the names of the Megatron modules that they become.

    Attributes:
        residual_scale: The factor on what attention and the MLP add to the hidden states.
        residual_dropout: The dropout on the same.
    """

    input_layernorm: Block | None
    self_attention: Block
    pre_mlp_layernorm: Block | None
    mlp: Block
    post_self_attn_layernorm: Block | None = None
    post_mlp_layernorm: Block | None = None
    residual_scale: float = 1.0
    residual_dropout: float = 0.0

    @functools.cached_property
    def blocks(self) -> dict[str, Block]:
        return {path: block for path, block in vars(self).items() if isinstance(block, Block)}

    def changed(self, *, attention: dict[str, Any], mlp: dict[str, Any] | None = None, **own: Any) -> Self:
        """A copy with other values for fields of its attention, of its MLP and of its own."""
        own["self_attention"] = dataclasses.replace(self.self_attention, **attention)
        return dataclasses.replace(self, mlp=dataclasses.replace(self.mlp, **mlp or {}), **own)

    def module_spec(self, backend: Any) -> Any:
        from swift_megatron.models.layers.decoder_layer import DecoderLayer

        specs = {path: block.module_spec(backend) for path, block in self.blocks.items()}
        residual = {"residual_scale": self.residual_scale, "residual_dropout": self.residual_dropout}
        return DecoderLayer.spec(specs, self.config_options(), **residual)

    def config_options(self) -> dict[str, Any]:
        return {key: value for block in self.blocks.values() for key, value in block.config_options().items()}

    def weights(self) -> Iterator[WeightMap]:
        return (each for path, block in self.blocks.items() for each in block.weights_at(path))

    def divided(self) -> Iterator[Divided]:
        return (each for block in self.blocks.values() for each in block.divided())

    def cache(self) -> KVSpec | None:
        return self.self_attention.cache()

    def carried(self, head_shards: int) -> dict[str, int]:
        """The width of each tensor that it writes for later layers, where a rank has a share of the heads."""
        attention = self.self_attention
        if not isinstance(attention, Attention) or not attention.shares_kv:
            return {}
        return dict.fromkeys(attention.shared_names, attention.num_query_groups * attention.head_dim // head_shards)

    def flops(self) -> tuple[int, int]:
        per_token, per_pair = zip(*(block.flops() for block in self.blocks.values()), strict=True)
        return sum(per_token), sum(per_pair)

    def saved_activations(self, settings: ActivationSettings) -> float:
        return sum(block.saved_activations(settings) for block in self.blocks.values())

    def backward_activations(self, settings: ActivationSettings) -> float:
        return max(block.backward_activations(settings) for block in self.blocks.values())
