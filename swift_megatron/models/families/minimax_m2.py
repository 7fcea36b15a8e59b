"""MiniMax-M2: Mixtral with a sigmoid router, and with query and key norms across all heads."""

from dataclasses import replace
from typing import Any

from swift_megatron.models.blocks.attention import Attention
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.moe import MoE, SigmoidRouting
from swift_megatron.models.blocks.norm import NormAcrossHeads
from swift_megatron.models.families.llama import ModelFamily, rms_norm
from swift_megatron.models.options import refuse_options, require_options
from swift_megatron.models.spec import ModelSpec

_BASE = ModelFamily(moe_block="block_sparse_moe", expert_projections=("w1", "w3", "w2"))


def describe(config: Any) -> ModelSpec:
    if rotary_dim := getattr(config, "rotary_dim", None):
        # The published configs give only this key, which transformers 5.17 ignores, turning whole heads.
        config.rope_parameters.setdefault("partial_rotary_factor", rotary_dim / config.head_dim)
    # Only the model's own remote code reads these keys.
    refuse_options(config, "shared_intermediate_size")
    require_options(config, scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_layer")
    norms = tuple(
        NormAcrossHeads(name=name, size=heads * config.head_dim, eps=config.rms_norm_eps)
        for name, heads in (("q_norm", config.num_attention_heads), ("k_norm", config.num_key_value_heads))
    )

    def changed(layer: Layer) -> Layer:
        assert isinstance(layer.self_attention, Attention) and isinstance(layer.mlp, MoE)
        experts = replace(layer.mlp, sigmoid=SigmoidRouting(bias_name="e_score_correction_bias"), normalise_top_k=True)
        return replace(layer, self_attention=replace(layer.self_attention, qk_norms=norms), mlp=experts)

    return ModelSpec.of(config, [changed(layer) for layer in _BASE.layers(config)], rms_norm(config, "model.norm"))
