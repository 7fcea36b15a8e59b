"""Llama, and the few ways in which its close relatives differ from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.attention import Attention
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.mlp import MLP
from swift_megatron.models.blocks.moe import MoE
from swift_megatron.models.blocks.norm import Norm
from swift_megatron.models.options import (
    UnsupportedOption,
    layer_windows,
    refuse_lone_expert,
    refuse_options,
    refuse_partial_rope,
)
from swift_megatron.models.spec import ModelSpec


@dataclass(frozen=True)
class ModelFamily:
    """A decoder with RMS norms, rotary attention and SwiGLU, under Llama's tensor names.

    Attributes:
        qkv_bias: Whether query, key and value have a bias, given the Hugging Face config.
        qk_norm: Whether queries and keys pass an RMS norm for each head.
        sliding_window: Whether the config's key of that name, and its `layer_types`, apply.
        moe_block: The name of a layer's mixture of experts.
        expert_projections: The names of an expert's gate, up and down projections.
    """

    qkv_bias: Callable[[Any], bool] = lambda config: False
    qk_norm: bool = False
    sliding_window: bool = False
    moe_block: str = "mlp"
    expert_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def describe(self, config: Any) -> ModelSpec:
        refuse_partial_rope(config)
        return ModelSpec.of(config, self.layers(config), rms_norm(config, "model.norm"))

    def layers(self, config: Any) -> list[Layer]:
        """A family that differs in more ways starts from these."""
        # transformers ignores a key that the family's config class does not declare.
        undeclared = [key for key in ("attention_bias", "mlp_bias") if not hasattr(type(config), key)]
        refuse_options(config, "router_jitter_noise", *undeclared)
        if config.hidden_act not in ("silu", "swish"):
            raise UnsupportedOption("hidden_act", config.hidden_act)
        return [
            Layer(
                name=f"model.layers.{index}",
                input_layernorm=rms_norm(config, "input_layernorm"),
                self_attention=self._attention(config, window if self.sliding_window else None),
                pre_mlp_layernorm=rms_norm(config, "post_attention_layernorm"),
                mlp=self._mlp(config, index),
            )
            for index, window in enumerate(layer_windows(config))
        ]

    def _attention(self, config: Any, window: int | None) -> Attention:
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        bias = bool(getattr(config, "attention_bias", False))
        return Attention(
            hidden_size=config.hidden_size,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=config.num_key_value_heads or config.num_attention_heads,
            head_dim=head_dim,
            window=window,
            qkv_bias=bias or self.qkv_bias(config),
            output_bias=bias,
            qk_norms=tuple(rms_norm(config, name, head_dim) for name in ("q_norm", "k_norm") if self.qk_norm),
        )

    def _mlp(self, config: Any, index: int) -> MLP | MoE:
        count = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
        dense, every = getattr(config, "mlp_only_layers", None) or (), getattr(config, "decoder_sparse_step", 1)
        if not count or index in dense or (index + 1) % every:
            bias = bool(getattr(config, "mlp_bias", False))
            return MLP(hidden_size=config.hidden_size, ffn_hidden_size=config.intermediate_size, bias=bias)
        normalise = getattr(config, "norm_topk_prob", True)
        refuse_lone_expert(config, "num_experts_per_tok", normalised=normalise)
        return MoE(
            name=self.moe_block,
            hidden_size=config.hidden_size,
            num_experts=count,
            top_k=config.num_experts_per_tok,
            ffn_hidden_size=getattr(config, "moe_intermediate_size", config.intermediate_size),
            shared_ffn_hidden_size=getattr(config, "shared_expert_intermediate_size", 0),
            normalise_top_k=normalise,
            projections=self.expert_projections,
        )


def rms_norm(config: Any, name: str, size: int | None = None) -> Norm:
    return Norm(name=name, size=size or config.hidden_size, eps=config.rms_norm_eps)


describe = ModelFamily().describe
