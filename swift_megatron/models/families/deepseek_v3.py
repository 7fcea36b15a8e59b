"""DeepSeek-V3 and R1, and Kimi K2, which has their architecture. GLM's mixtures of experts use its parts."""

import math
from collections.abc import Iterable
from typing import Any

from swift_megatron.models.blocks.base import Block
from swift_megatron.models.blocks.latent_attention import LatentAttention
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.mlp import MLP
from swift_megatron.models.blocks.moe import MoE, SigmoidRouting
from swift_megatron.models.blocks.mtp import DEEPSEEK_NAMES, MultiTokenPrediction
from swift_megatron.models.blocks.norm import Norm
from swift_megatron.models.families.llama import rms_norm
from swift_megatron.models.options import UnsupportedOption, refuse_options, refuse_partial_rope, require_options
from swift_megatron.models.spec import ModelSpec

# transformers gives the latents' norms this epsilon, whatever the config's is.
_LATENT_EPS = 1e-6


def describe(config: Any) -> ModelSpec:
    return decoder(config, latent_attention(config), after_dense_layers(config))


def after_dense_layers(config: Any) -> list[bool]:
    return [index >= (config.first_k_dense_replace or 0) for index in range(config.num_hidden_layers)]


def decoder(config: Any, attention: Block, sparse: Iterable[bool]) -> ModelSpec:
    """`sparse` says of each layer whether it has experts."""
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedOption("hidden_act", config.hidden_act)
    dense = MLP(hidden_size=config.hidden_size, ffn_hidden_size=config.intermediate_size)
    layers = [
        Layer(
            name=f"model.layers.{index}",
            input_layernorm=rms_norm(config, "input_layernorm"),
            self_attention=attention,
            pre_mlp_layernorm=rms_norm(config, "post_attention_layernorm"),
            mlp=_experts(config) if has_experts else dense,
        )
        for index, has_experts in enumerate(sparse)
    ]
    norm = rms_norm(config, "model.norm")
    mtp = MultiTokenPrediction(layer=layers[-1], norm=norm, names=DEEPSEEK_NAMES, first=len(layers))
    return ModelSpec.of(config, layers, norm, mtp=mtp)


def latent_attention(config: Any) -> LatentAttention:
    refuse_options(config, "attention_bias")
    refuse_partial_rope(config)
    rope = config.rope_parameters
    if config.num_key_value_heads != config.num_attention_heads:
        raise UnsupportedOption("num_key_value_heads", config.num_key_value_heads)
    if config.head_dim != config.qk_rope_head_dim:
        raise UnsupportedOption("head_dim", config.head_dim)
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        # YaRN's temperature, here on all of a head's channels.
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    return LatentAttention(
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        q_norm=Norm(name="q_a_layernorm", size=config.q_lora_rank, eps=_LATENT_EPS) if config.q_lora_rank else None,
        kv_norm=Norm(name="kv_a_layernorm", size=config.kv_lora_rank, eps=_LATENT_EPS),
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        scale=scale,
        interleaved=bool(config.rope_interleave),
    )


def _experts(config: Any) -> MoE:
    # Only the models' own remote code reads these keys.
    require_options(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    count, groups, top_groups = config.n_routed_experts, config.n_group, config.topk_group
    if not groups or count % groups or count < 2 * groups:
        raise UnsupportedOption("n_group", groups)
    if not top_groups or top_groups > groups or top_groups * count // groups < config.num_experts_per_tok:
        raise UnsupportedOption("topk_group", top_groups)
    if not config.n_shared_experts:
        # transformers would store a shared expert of no width.
        raise UnsupportedOption("n_shared_experts", config.n_shared_experts)
    return MoE(
        hidden_size=config.hidden_size,
        num_experts=count,
        top_k=config.num_experts_per_tok,
        ffn_hidden_size=config.moe_intermediate_size,
        sigmoid=SigmoidRouting(groups=groups, top_groups=top_groups, scale=config.routed_scaling_factor),
        normalise_top_k=bool(config.norm_topk_prob),
        shared_ffn_hidden_size=config.n_shared_experts * config.moe_intermediate_size,
        shared_gate=False,
    )
