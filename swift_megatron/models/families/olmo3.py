"""OLMo 3: norms after attention and the MLP instead of before them, and query and key norms across heads."""

from typing import Any

from swift_megatron.models.blocks.norm import NormAcrossHeads
from swift_megatron.models.families.llama import ModelFamily, rms_norm
from swift_megatron.models.options import refuse_partial_rope
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    refuse_partial_rope(config)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    qk_norms = tuple(
        NormAcrossHeads(name=name, size=heads * head_dim, eps=config.rms_norm_eps)
        for name, heads in (("q_norm", config.num_attention_heads), ("k_norm", config.num_key_value_heads))
    )
    # Older versions of transformers give all layers one rope.
    by_type = "full_attention" in config.rope_parameters
    layers = [
        layer.changed(
            attention={"qk_norms": qk_norms, "rope": config.layer_types[index] if by_type else None},
            input_layernorm=None,
            post_self_attn_layernorm=rms_norm(config, "post_attention_layernorm"),
            pre_mlp_layernorm=None,
            post_mlp_layernorm=rms_norm(config, "post_feedforward_layernorm"),
        )
        for index, layer in enumerate(ModelFamily(sliding_window=True).layers(config))
    ]
    return ModelSpec.of(config, layers, rms_norm(config, "model.norm"))
