"""Qwen3-Next: the layers of Qwen3.5's MoE, with the delta net's projections stored fused."""

from typing import Any

from swift_megatron.models.blocks.base import Block
from swift_megatron.models.blocks.mlp import MLP
from swift_megatron.models.families.qwen3_5_moe_text import experts
from swift_megatron.models.families.qwen3_5_text import describe_hybrid
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    def mlp_of(index: int) -> Block:
        if not config.num_experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return MLP(hidden_size=config.hidden_size, ffn_hidden_size=config.intermediate_size)
        return experts(config, normalise_top_k=config.norm_topk_prob)

    return describe_hybrid(config, mlp_of, fused_projections=True, mtp_key="num_nextn_predict_layers")
