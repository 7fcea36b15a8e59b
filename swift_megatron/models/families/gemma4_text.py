"""Gemma 4's text model, dense or with experts."""

import dataclasses
from typing import Any

from swift_megatron.models.blocks.attention import Attention
from swift_megatron.models.blocks.mlp import MLP
from swift_megatron.models.blocks.norm import Norm
from swift_megatron.models.blocks.per_layer_inputs import PerLayerEmbedding, PerLayerGate, input_name
from swift_megatron.models.blocks.scaled_layer import ResidualRoutedMoE, ScaledLayer, SecondMLP
from swift_megatron.models.families.llama import rms_norm
from swift_megatron.models.options import (
    UnsupportedOption,
    layer_windows,
    refuse_lone_expert,
    refuse_partial_rope,
    require_options,
)
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    refuse_partial_rope(config)
    # "vision" lets only an image's tokens see each other both ways.
    if config.use_bidirectional_attention == "all":
        raise UnsupportedOption("use_bidirectional_attention", "all")
    require_options(config, hidden_activation="gelu_pytorch_tanh")
    per_layer = None
    if config.hidden_size_per_layer_input:
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise UnsupportedOption("vocab_size_per_layer_input", config.vocab_size_per_layer_input)
        per_layer = PerLayerEmbedding(
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size_per_layer_input,
            num_layers=config.num_hidden_layers,
            norm=rms_norm(config, "per_layer_projection_norm", config.hidden_size_per_layer_input),
        )
    return ModelSpec.of(
        config,
        [_layer(config, index) for index in range(config.num_hidden_layers)],
        rms_norm(config, "model.norm"),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        per_layer_embedding=per_layer,
    )


def _layer(config: Any, index: int) -> ScaledLayer:
    attention = _attention(config, index)
    width = config.intermediate_size * (2 if config.use_double_wide_mlp and attention.kv_source is not None else 1)
    layer = ScaledLayer(
        name=f"model.layers.{index}",
        input_layernorm=rms_norm(config, "input_layernorm"),
        self_attention=attention,
        post_self_attn_layernorm=rms_norm(config, "post_attention_layernorm"),
        pre_mlp_layernorm=rms_norm(config, "pre_feedforward_layernorm"),
        mlp=MLP(hidden_size=config.hidden_size, ffn_hidden_size=width, activation="gelu"),
        post_mlp_layernorm=rms_norm(config, "post_feedforward_layernorm"),
    )
    if config.enable_moe_block:
        layer = _with_experts(config, layer)
    if not config.hidden_size_per_layer_input:
        return layer
    return dataclasses.replace(
        layer,
        input_name=input_name(index),
        input_gate=PerLayerGate(hidden_size=config.hidden_size, size=config.hidden_size_per_layer_input),
        post_input_gate_layernorm=rms_norm(config, "post_per_layer_input_norm"),
    )


def _attention(config: Any, index: int) -> Attention:
    sizes, kind = config.per_layer_config[index], config.layer_types[index]
    sources = [_kv_source(config, layer) for layer in range(config.num_hidden_layers)]
    return Attention(
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=sizes.num_key_value_heads,
        head_dim=sizes.head_dim,
        scale=1.0,
        window=layer_windows(config)[index],
        two_way=config.use_bidirectional_attention == "vision" and kind == "sliding_attention",
        rope=kind,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norms=tuple(rms_norm(config, name, sizes.head_dim) for name in ("q_norm", "k_norm")),
        value_norm=Norm(name="v_norm", size=sizes.head_dim, eps=config.rms_norm_eps, with_scale=False),
        k_eq_v=config.attention_k_eq_v and kind == "full_attention",
        shares_kv=index in sources,
        kv_source=sources[index],
    )


def _kv_source(config: Any, index: int) -> int | None:
    """The last layers read the keys and values of the last layer of their type that makes its own."""
    kinds, first_reader = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    if index < first_reader:
        return None
    if not (alike := [layer for layer in range(first_reader) if kinds[layer] == kinds[index]]):
        raise UnsupportedOption("num_kv_shared_layers", config.num_kv_shared_layers)
    return alike[-1]


def _with_experts(config: Any, layer: ScaledLayer) -> ScaledLayer:
    refuse_lone_expert(config, "top_k_experts")
    experts = ResidualRoutedMoE(
        hidden_size=config.hidden_size,
        num_experts=config.num_experts,
        top_k=config.top_k_experts,
        ffn_hidden_size=config.moe_intermediate_size,
        activation="gelu",
        eps=config.rms_norm_eps,
    )
    return dataclasses.replace(
        layer,
        pre_dense_mlp_layernorm=layer.pre_mlp_layernorm,
        dense_mlp=SecondMLP(**vars(layer.mlp)),
        post_dense_mlp_layernorm=rms_norm(config, "post_feedforward_layernorm_1"),
        pre_mlp_layernorm=rms_norm(config, "pre_feedforward_layernorm_2"),
        mlp=experts,
        post_experts_layernorm=rms_norm(config, "post_feedforward_layernorm_2"),
    )
