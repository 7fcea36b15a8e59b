"""Gemma 3's text model."""

from typing import Any

from swift_megatron.models.blocks.attention import Attention
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.mlp import MLP
from swift_megatron.models.blocks.norm import Norm
from swift_megatron.models.options import layer_windows, refuse_options, refuse_partial_rope, require_options
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    # transformers reads `attn_logit_softcapping` and never applies it, so it has no effect here either.
    refuse_options(config, "use_bidirectional_attention")
    refuse_partial_rope(config)
    require_options(config, hidden_activation="gelu_pytorch_tanh")

    def norm(name: str, size: int = config.hidden_size) -> Norm:
        return Norm(name=name, size=size, eps=config.rms_norm_eps, zero_centered=True)

    layers = [
        Layer(
            name=f"model.layers.{index}",
            input_layernorm=norm("input_layernorm"),
            self_attention=Attention(
                hidden_size=config.hidden_size,
                num_attention_heads=config.num_attention_heads,
                num_query_groups=config.num_key_value_heads,
                head_dim=config.head_dim,
                scale=config.query_pre_attn_scalar**-0.5,
                window=window,
                two_way=True,
                rope=config.layer_types[index],
                qkv_bias=config.attention_bias,
                output_bias=config.attention_bias,
                qk_norms=(norm("q_norm", config.head_dim), norm("k_norm", config.head_dim)),
            ),
            post_self_attn_layernorm=norm("post_attention_layernorm"),
            pre_mlp_layernorm=norm("pre_feedforward_layernorm"),
            mlp=MLP(hidden_size=config.hidden_size, ffn_hidden_size=config.intermediate_size, activation="gelu"),
            post_mlp_layernorm=norm("post_feedforward_layernorm"),
        )
        for index, window in enumerate(layer_windows(config))
    ]
    scale, softcap = config.hidden_size**0.5, config.final_logit_softcapping
    return ModelSpec.of(config, layers, norm("model.norm"), embedding_scale=scale, logit_softcap=softcap)
