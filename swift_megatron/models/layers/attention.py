"""The attention that goes into a Megatron layer, whose own refuses packing, CP and SP."""

from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.models.layers.carried import Carried
from swift_megatron.models.layers.expert_choices import ExpertChoices
from swift_megatron.models.layers.rope import Rope
from swift_megatron.ops.attention import AttentionContext
from swift_megatron.ops.pointwise import rotate


@dataclass
class ForwardPass:
    """Travels through Megatron's block as `packed_seq_params`, so a recomputed layer meets its own batch again."""

    attention: AttentionContext
    rotary_tables: dict[Rope, Tensor]
    routing: Any = None
    carried: Carried = field(default_factory=Carried)
    choices: ExpertChoices | None = None

    def rotate(self, heads: Tensor, rope: Rope) -> Tensor:
        """Turn [t, heads, d] or [t, groups, heads, d]. Interleaved pairs come back apart, which changes no score."""
        tables = self.rotary_tables[rope]
        if rope.interleaved:
            turned = tables.shape[-1]
            heads = torch.cat([heads[..., :turned:2], heads[..., 1:turned:2], heads[..., turned:]], dim=-1)
        return rotate(heads, tables[:, :, None] if heads.dim() == 4 else tables)


class SelfAttention(nn.Module):
    """Grouped-query attention, with Megatron's weight order: each group's queries, then its key, then its value.

    `block` is the `Attention` that describes it.
    """

    def __init__(self, config: TransformerConfig, layer_number: int, *, backend: Any, block: Any, **built: Any) -> None:
        super().__init__()
        self.block, self.dropout = block, config.attention_dropout
        # The layer under whose number a sampler stores the keys.
        self.layer = layer_number - 1 if block.kv_source is None else block.kv_source
        self.scale = block.head_dim**-0.5 if block.scale is None else block.scale
        self.rope = Rope(block.rope, block.head_dim) if block.use_rope else None
        tp = config.tensor_model_parallel_size
        self.groups = block.num_query_groups // tp
        self.heads_in_group = [rows // (block.num_query_groups * block.head_dim) for rows in block.projected.values()]
        heads = block.num_attention_heads
        self.sinks = nn.Parameter(torch.empty(heads // tp, dtype=config.params_dtype)) if block.sinks else None
        shared = {"config": config, "is_expert": False, "tp_group": built["pg_collection"].tp}
        self.linear_qkv = backend.column_parallel_linear()(
            config.hidden_size,
            sum(block.projected.values()),
            init_method=config.init_method,
            gather_output=False,
            bias=block.qkv_bias,
            skip_bias_add=False,
            tp_comm_buffer_name="qkv",
            **shared,
        )
        self.linear_proj = backend.row_parallel_linear()(
            heads * block.head_dim,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            bias=block.output_bias,
            skip_bias_add=True,
            tp_comm_buffer_name="proj",
            **shared,
        )
        # Under `qk_layernorm` Megatron finds the first two by name, and sums their gradients over TP.
        norms = {path: norm.module_spec(backend)(config=config) for path, norm in block.norms.items()}
        self.q_layernorm, self.k_layernorm, self.v_layernorm = (norms.get(f"{each}_layernorm") for each in "qkv")

    def forward(self, hidden: Tensor, forward_pass: ForwardPass) -> tuple[Tensor, None]:
        block, gate = self.block, None
        mixed, _bias = self.linear_qkv(hidden)
        tokens = len(mixed)
        query, *projected = mixed.view(tokens, self.groups, -1, block.head_dim).split(self.heads_in_group, 2)
        if block.output_gate:
            query, gate = query.unflatten(2, (-1, 2)).unbind(3)
        query = self._turned(query, self.q_layernorm, forward_pass)
        if block.query_scaling:
            beta, period = block.query_scaling
            factor = 1 + beta * (forward_pass.attention.positions // period).float().log1p()
            query = query * factor.to(query.dtype)[:, None, None]
        if projected:
            key, value = self._turned(projected[0], self.k_layernorm, forward_pass), projected[-1]
            # A copy of the values lets the fused projection be freed before backward.
            value = (self.v_layernorm(value) if self.v_layernorm else value).flatten(1, 2).contiguous()
        else:
            key, value = (forward_pass.carried[name].reshape(tokens, self.groups, -1) for name in block.shared_names)
        dropout = self.dropout if self.training else 0.0
        stored = not projected and block.shared_names[0] not in forward_pass.carried.received
        options: dict[str, Any] = {"sinks": self.sinks, "softcap": block.softcap, "stored": stored}
        attend = forward_pass.attention.attend
        attended = attend(
            query, key, value, self.layer, self.scale, block.window, dropout, two_way=block.two_way, **options
        )
        if block.shares_kv:
            attended = forward_pass.carried.write(dict(zip(block.shared_names, (key, value), strict=True)), attended)
        if gate is not None:
            attended = attended * gate.sigmoid().flatten(1, 2)
        output, bias = self.linear_proj(attended.reshape(tokens, 1, -1))
        return output + bias if block.output_bias else output, None

    def _turned(self, heads: Tensor, norm: nn.Module | None, forward_pass: ForwardPass) -> Tensor:
        heads = norm(heads) if norm else heads
        return (forward_pass.rotate(heads, self.rope) if self.rope else heads).flatten(1, 2)
