"""A decoder layer, with its norms and its MLP's activation. Training, scoring and sampling all run this forward."""

import copy
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from swift_megatron.ops.pointwise import gate, rms_norm

# The modules that Megatron's layer builds.
_SUBMODULES = ("input_layernorm", "self_attention", "pre_mlp_layernorm", "mlp")


class RMSNorm(nn.Module):
    weight: Tensor

    def __init__(
        self,
        config: TransformerConfig,
        *,
        size: int,
        epsilon: float,
        zero_centered: bool,
        with_scale: bool = True,
        **_: Any,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered = epsilon, zero_centered
        if not with_scale:
            self.register_buffer("weight", torch.ones(size, dtype=config.params_dtype), persistent=False)
            return
        self.weight = nn.Parameter(torch.empty(size, dtype=config.params_dtype))
        # Under SP each rank sees other tokens; this mark makes Megatron sum the gradient.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.gain(), self.eps)

    def gain(self) -> Tensor:
        return self.weight.float() + 1 if self.zero_centered else self.weight


class RMSNormAcrossHeads(RMSNorm):
    """Of [t, groups, heads, d]. A TP rank has its own heads' weights, and only sums of squares cross ranks."""

    def __init__(self, config: TransformerConfig, *, size: int, **options: Any) -> None:
        super().__init__(config, size=size // config.tensor_model_parallel_size, **options)
        self.size = size
        vars(self.weight)["sequence_parallel"] = False

    def forward(self, hidden: Tensor) -> Tensor:
        flat = hidden.flatten(1)
        if len(self.weight) == self.size:
            return super().forward(flat).view(hidden.shape)
        squares = torch.linalg.vector_norm(flat, dim=-1, keepdim=True, dtype=torch.float32).square()
        # Each rank's output depends on the sum, so its gradient is summed too.
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares.clone())
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)
        normed = (flat * torch.rsqrt(squares / self.size + self.eps)).to(flat.dtype)
        return (normed * self.gain()).to(flat.dtype).view(hidden.shape)


class GatedActivation(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.gelu = config.activation_func is nn.functional.gelu

    def forward(self, inputs: Tensor) -> Tensor:
        return gate(inputs, self.gelu)


class DecoderLayer(TransformerLayer):
    """Megatron builds and numbers it. Its own forward has no place for a norm after attention or the MLP."""

    post_self_attn_layernorm: nn.Module | None
    post_mlp_layernorm: nn.Module | None

    @classmethod
    def spec(cls, modules: dict[str, Any], options: dict[str, Any], **arguments: Any) -> ModuleSpec:
        """`options` are the fields of the config that this layer's modules read, which other layers need not share."""
        known = TransformerLayerSubmodules(**{path: modules[path] for path in _SUBMODULES if path in modules})
        return ModuleSpec(cls, {"modules": modules, "options": options, **arguments}, known)

    def __init__(
        self,
        config: TransformerConfig,
        *,
        modules: dict[str, Any],
        options: dict[str, Any],
        residual_scale: float = 1.0,
        residual_dropout: float = 0.0,
        **built: Any,
    ) -> None:
        if any(getattr(config, key) != value for key, value in options.items()):
            config = copy.copy(config)
            vars(config).update(options)
        super().__init__(config, **built)
        self.residual_scale, self.residual_dropout = residual_scale, residual_dropout
        self.post_self_attn_layernorm = self.post_mlp_layernorm = None
        for path in (path for path in modules if path not in _SUBMODULES):
            setattr(self, path, modules[path](config=config))

    def forward(self, hidden_states: Tensor, *, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        update = self.self_attention(self.input_layernorm(hidden_states), packed_seq_params)[0]
        hidden = self.added(hidden_states, update, self.post_self_attn_layernorm)
        return self.added(hidden, self.feed_forward(hidden), self.post_mlp_layernorm), None

    def feed_forward(self, hidden: Tensor) -> Tensor:
        update, bias = self.mlp(self.pre_mlp_layernorm(hidden))
        return update if bias is None else update + bias

    def added(self, residual: Tensor, update: Tensor, norm: nn.Module | None) -> Tensor:
        update = norm(update) if norm else update
        if self.residual_dropout and self.training:
            # Under SP Megatron's block has already given each TP rank its own random numbers.
            update = nn.functional.dropout(update, self.residual_dropout)
        return residual + update if self.residual_scale == 1 else residual.add(update, alpha=self.residual_scale)
