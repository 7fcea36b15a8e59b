"""The norm and attention that go into Megatron's layer spec; its own refuse packing, CP and SP."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.models.architecture import Architecture
from swift_megatron.ops.attention import AttentionContext
from swift_megatron.ops.pointwise import rms_norm, rotate


class RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        # Under SP each rank sees other tokens; this mark makes Megatron sum the gradient.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps)


@dataclass
class ForwardPass:
    """Travels through Megatron's block as `packed_seq_params`, so a recomputed layer meets its own batch again."""

    attention: AttentionContext
    routing: Any = None


class SelfAttention(nn.Module):
    """Grouped-query attention, with Megatron's weight order: each group's queries, then its key, then its value."""

    def __init__(
        self, config: TransformerConfig, layer_number: int, *, architecture: Architecture, backend: Any, **built: Any
    ) -> None:
        super().__init__()
        self.layer = layer_number - 1
        self.window = architecture.windows[self.layer]
        self.dropout = config.attention_dropout
        self.head_dim = architecture.head_dim
        self.groups = architecture.num_query_groups // config.tensor_model_parallel_size
        self.heads_per_group = architecture.num_attention_heads // architecture.num_query_groups
        shared = {"config": config, "is_expert": False, "tp_group": built["pg_collection"].tp}
        self.linear_qkv = backend.column_parallel_linear()(
            architecture.hidden_size,
            (architecture.num_attention_heads + 2 * architecture.num_query_groups) * self.head_dim,
            init_method=config.init_method,
            gather_output=False,
            bias=architecture.qkv_bias,
            skip_bias_add=False,
            tp_comm_buffer_name="qkv",
            **shared,
        )
        self.linear_proj = backend.row_parallel_linear()(
            architecture.num_attention_heads * self.head_dim,
            architecture.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            bias=False,
            skip_bias_add=True,
            tp_comm_buffer_name="proj",
            **shared,
        )
        # Megatron finds these two by name and sums their gradients over TP, where each rank sees other heads.
        self.q_layernorm, self.k_layernorm = (
            RMSNorm(config, self.head_dim, architecture.norm_eps) if architecture.family.qk_norm else None
            for _ in range(2)
        )

    def forward(
        self, hidden: Tensor, *, rotary_pos_emb: Tensor, packed_seq_params: ForwardPass, **_: Any
    ) -> tuple[Tensor, None]:
        mixed, _bias = self.linear_qkv(hidden)
        tokens = len(mixed)
        query, key, value = mixed.view(tokens, self.groups, -1, self.head_dim).split([self.heads_per_group, 1, 1], 2)
        if self.q_layernorm is not None and self.k_layernorm is not None:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        query, key = (rotate(heads, rotary_pos_emb[:, :, None]).flatten(1, 2) for heads in (query, key))
        dropout = self.dropout if self.training else 0.0
        # A copy of the values lets the fused projection be freed before backward.
        value = value.squeeze(2).contiguous()
        attended = packed_seq_params.attention.attend(query, key, value, self.layer, self.window, dropout)
        output, _bias = self.linear_proj(attended.reshape(tokens, 1, -1))
        return output, None
