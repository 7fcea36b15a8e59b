"""Qwen3.5's text model with experts in every layer, beside a gated shared one."""

from typing import Any

from swift_megatron.models.blocks.moe import MoE
from swift_megatron.models.families.qwen3_5_text import describe_hybrid
from swift_megatron.models.options import refuse_lone_expert
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    moe = experts(config, normalise_top_k=True)
    return describe_hybrid(config, lambda index: moe)


def experts(config: Any, *, normalise_top_k: bool) -> MoE:
    refuse_lone_expert(config, "num_experts_per_tok", normalised=normalise_top_k)
    return MoE(
        hidden_size=config.hidden_size,
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        ffn_hidden_size=config.moe_intermediate_size,
        shared_ffn_hidden_size=config.shared_expert_intermediate_size,
        normalise_top_k=normalise_top_k,
    )
