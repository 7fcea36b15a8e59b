"""The modules of Gemma 4's decoder layer."""

from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.models.layers.decoder_layer import DecoderLayer
from swift_megatron.models.layers.router import Router
from swift_megatron.ops.pointwise import rms_norm


class ScaledDecoderLayer(DecoderLayer):
    """`input_name` is that of its per-layer input, if it has one."""

    def __init__(self, config: TransformerConfig, *, input_name: str | None, **arguments: Any) -> None:
        super().__init__(config, **arguments)
        self.input_name, self.has_experts = input_name, hasattr(self, "dense_mlp")
        self.layer_scalar = nn.Buffer(torch.empty(1, dtype=config.params_dtype))

    def forward(self, hidden_states: Tensor, *, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        hidden = super().forward(hidden_states, packed_seq_params=packed_seq_params)[0]
        if self.input_name:
            update = self.input_gate(hidden, packed_seq_params.carried[self.input_name])
            hidden = self.added(hidden, update, self.post_input_gate_layernorm)
        return hidden * self.layer_scalar, None

    def feed_forward(self, hidden: Tensor) -> Tensor:
        if not self.has_experts:
            return super().feed_forward(hidden)
        dense = self.dense_mlp(self.pre_dense_mlp_layernorm(hidden))[0]
        self.mlp.router.residual = hidden
        return self.post_dense_mlp_layernorm(dense) + self.post_experts_layernorm(super().feed_forward(hidden))


class ResidualRouter(Router):
    """It reads the residual through a norm of its own, where Megatron's layer would give it the experts' input."""

    def __init__(self, config: TransformerConfig, *, epsilon: float, **built: Any) -> None:
        super().__init__(config, bias=False, **built)
        self.eps = epsilon
        self.residual: Tensor | None = None
        self.scale = nn.Parameter(torch.empty(config.hidden_size, dtype=config.params_dtype))
        self.per_expert_scale = nn.Parameter(torch.empty(self.num_experts, dtype=config.params_dtype))
        for parameter in (self.scale, self.per_expert_scale):
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, _: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        residual, self.residual = self.residual, None
        assert residual is not None
        normed = rms_norm(residual, self.scale.float() * len(self.scale) ** -0.5, self.eps)
        probs, chosen = super().forward(normed, *args, **kwargs)
        return probs * self.per_expert_scale, chosen
