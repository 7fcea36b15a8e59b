"""A decoder layer, with its norms and its MLP's activation. Training, scoring and sampling all run this forward."""

import copy
from typing import Any

import torch
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from swift_megatron.ops.pointwise import gate, rms_norm

_POST_NORMS = ("post_self_attn_layernorm", "post_mlp_layernorm")


class RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, *, size: int, epsilon: float, zero_centered: bool, **_: Any) -> None:
        super().__init__()
        self.eps, self.zero_centered = epsilon, zero_centered
        self.weight = nn.Parameter(torch.empty(size, dtype=config.params_dtype))
        # Under SP each rank sees other tokens; this mark makes Megatron sum the gradient.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight.float() + 1 if self.zero_centered else self.weight, self.eps)


class GatedActivation(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.gelu = config.activation_func is nn.functional.gelu

    def forward(self, inputs: Tensor) -> Tensor:
        return gate(inputs, self.gelu)


class DecoderLayer(TransformerLayer):
    """Megatron builds and numbers it. Its own forward has no place for a norm after attention or the MLP."""

    @classmethod
    def spec(cls, modules: dict[str, Any], options: dict[str, Any]) -> ModuleSpec:
        """`options` are the fields of the config that this layer's modules read, which other layers need not share."""
        known = {path: spec for path, spec in modules.items() if path not in _POST_NORMS}
        return ModuleSpec(cls, {"modules": modules, "options": options}, TransformerLayerSubmodules(**known))

    def __init__(
        self, config: TransformerConfig, *, modules: dict[str, Any], options: dict[str, Any], **built: Any
    ) -> None:
        if any(getattr(config, key) != value for key, value in options.items()):
            config = copy.copy(config)
            vars(config).update(options)
        super().__init__(config, **built)
        self.post_self_attn_layernorm, self.post_mlp_layernorm = (
            modules[path](config=config) if path in modules else None for path in _POST_NORMS
        )

    def forward(self, hidden_states: Tensor, *, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        update = self.self_attention(self.input_layernorm(hidden_states), packed_seq_params)[0]
        hidden = hidden_states + (self.post_self_attn_layernorm(update) if self.post_self_attn_layernorm else update)
        update = self.mlp(self.pre_mlp_layernorm(hidden))[0]
        return hidden + (self.post_mlp_layernorm(update) if self.post_mlp_layernorm else update), None
