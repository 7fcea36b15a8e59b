"""Qwen3.5's text model: gated delta nets, with gated attention in every fourth layer."""

import dataclasses
from collections.abc import Callable
from typing import Any

from swift_megatron.models.blocks.attention import Attention
from swift_megatron.models.blocks.base import Block
from swift_megatron.models.blocks.delta_net import GatedDeltaNet
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.mlp import MLP
from swift_megatron.models.blocks.mtp import QWEN_NAMES, MultiTokenPrediction
from swift_megatron.models.blocks.norm import Norm
from swift_megatron.models.options import UnsupportedOption
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    mlp = MLP(hidden_size=config.hidden_size, ffn_hidden_size=config.intermediate_size)
    return describe_hybrid(config, lambda index: mlp)


def describe_hybrid(
    config: Any,
    mlp_of: Callable[[int], Block],
    *,
    fused_projections: bool = False,
    mtp_key: str = "mtp_num_hidden_layers",
) -> ModelSpec:
    """Text has the same position on all three axes of the multimodal rope, which is then a plain one."""
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedOption("hidden_act", config.hidden_act)
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise UnsupportedOption("linear_num_value_heads", config.linear_num_value_heads)
    if set(config.layer_types) - {"linear_attention"} != {"full_attention"}:
        raise UnsupportedOption("layer_types", sorted(set(config.layer_types)))

    def norm(name: str, size: int = config.hidden_size) -> Norm:
        return Norm(name=name, size=size, eps=config.rms_norm_eps, zero_centered=True)

    attention = Attention(
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        head_dim=config.head_dim,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norms=(norm("q_norm", config.head_dim), norm("k_norm", config.head_dim)),
        output_gate=True,
    )
    delta_net = GatedDeltaNet(
        hidden_size=config.hidden_size,
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=config.linear_num_value_heads,
        key_head_dim=config.linear_key_head_dim,
        value_head_dim=config.linear_value_head_dim,
        conv_kernel_dim=config.linear_conv_kernel_dim,
        eps=config.rms_norm_eps,
        fused_projections=fused_projections,
    )
    layers = [
        Layer(
            name=f"model.layers.{index}",
            input_layernorm=norm("input_layernorm"),
            self_attention=attention if layer_type == "full_attention" else delta_net,
            pre_mlp_layernorm=norm("post_attention_layernorm"),
            mlp=mlp_of(index),
        )
        for index, layer_type in enumerate(config.layer_types)
    ]
    final_norm, mtp_layer = norm("model.norm"), dataclasses.replace(layers[0], self_attention=attention)
    mtp = MultiTokenPrediction(layer=mtp_layer, norm=final_norm, names=QWEN_NAMES, count_key=mtp_key)
    return ModelSpec.of(config, layers, final_norm, mtp=mtp)
