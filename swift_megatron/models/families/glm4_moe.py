"""GLM-4.5 and its successors: DeepSeek-V3's experts behind grouped-query attention."""

from typing import Any

from swift_megatron.models.blocks.attention import Attention
from swift_megatron.models.families.deepseek_v3 import after_dense_layers, decoder
from swift_megatron.models.families.llama import rms_norm
from swift_megatron.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention = Attention(
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        head_dim=head_dim,
        qkv_bias=config.attention_bias,
        qk_norms=tuple(rms_norm(config, name, head_dim) for name in ("q_norm", "k_norm") if config.use_qk_norm),
    )
    return decoder(config, attention, after_dense_layers(config))
