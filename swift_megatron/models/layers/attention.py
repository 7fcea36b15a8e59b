"""The attention that goes into a Megatron layer, whose own refuses packing, CP and SP."""

from dataclasses import dataclass
from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.ops.attention import AttentionContext
from swift_megatron.ops.pointwise import rotate

# A layer's key in the config's `rope_parameters`, if it has one, and its head size.
Rope = tuple[str | None, int]


@dataclass
class ForwardPass:
    """Travels through Megatron's block as `packed_seq_params`, so a recomputed layer meets its own batch again."""

    attention: AttentionContext
    rotary_tables: dict[Rope, Tensor]
    routing: Any = None


class SelfAttention(nn.Module):
    """Grouped-query attention, with Megatron's weight order: each group's queries, then its key, then its value."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        *,
        backend: Any,
        scale: float,
        window: int | None,
        rope: str | None,
        qk_norms: list[Any],
        **built: Any,
    ) -> None:
        super().__init__()
        self.layer, self.scale, self.window, self.dropout = layer_number - 1, scale, window, config.attention_dropout
        self.head_dim = config.kv_channels
        self.rope: Rope = rope, self.head_dim
        self.groups = config.num_query_groups // config.tensor_model_parallel_size
        self.heads_per_group = config.num_attention_heads // config.num_query_groups
        shared = {"config": config, "is_expert": False, "tp_group": built["pg_collection"].tp}
        self.linear_qkv = backend.column_parallel_linear()(
            config.hidden_size,
            (config.num_attention_heads + 2 * config.num_query_groups) * self.head_dim,
            init_method=config.init_method,
            gather_output=False,
            bias=config.add_qkv_bias,
            skip_bias_add=False,
            tp_comm_buffer_name="qkv",
            **shared,
        )
        self.linear_proj = backend.row_parallel_linear()(
            config.num_attention_heads * self.head_dim,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            bias=False,
            skip_bias_add=True,
            tp_comm_buffer_name="proj",
            **shared,
        )
        # Megatron finds these two by name and sums their gradients over TP, where each rank sees other heads.
        norms: list[Any] = [norm(config=config) for norm in qk_norms] or [None, None]
        self.q_layernorm, self.k_layernorm = norms

    def forward(self, hidden: Tensor, forward_pass: ForwardPass) -> tuple[Tensor, None]:
        mixed, _bias = self.linear_qkv(hidden)
        tokens = len(mixed)
        query, key, value = mixed.view(tokens, self.groups, -1, self.head_dim).split([self.heads_per_group, 1, 1], 2)
        if self.q_layernorm is not None and self.k_layernorm is not None:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        tables = forward_pass.rotary_tables[self.rope][:, :, None]
        query, key = (rotate(heads, tables).flatten(1, 2) for heads in (query, key))
        dropout = self.dropout if self.training else 0.0
        # A copy of the values lets the fused projection be freed before backward.
        value = value.squeeze(2).contiguous()
        attended = forward_pass.attention.attend(query, key, value, self.layer, self.scale, self.window, dropout)
        output, _bias = self.linear_proj(attended.reshape(tokens, 1, -1))
        return output, None
