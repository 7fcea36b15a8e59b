"""Latent attention for a Megatron layer, with the module names of Megatron's own, which refuses packs and CP."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from swift_megatron.models.layers.attention import ForwardPass
from swift_megatron.models.layers.replicated_linear import ReplicatedLinear
from swift_megatron.models.layers.rope import Rope


class LatentSelfAttention(nn.Module):
    """`block` is the `LatentAttention` that describes it."""

    def __init__(self, config: TransformerConfig, layer_number: int, *, backend: Any, block: Any, **built: Any) -> None:
        super().__init__()
        self.block, self.layer, self.dropout = block, layer_number - 1, config.attention_dropout
        self.rope = Rope(None, block.qk_rope_head_dim, block.interleaved)
        self.group, self.sequence_parallel = built["pg_collection"].tp, config.sequence_parallel
        self.heads = block.num_attention_heads // config.tensor_model_parallel_size
        shared = {"config": config, "bias": False, "is_expert": False, "tp_group": self.group}

        def to_heads(size: int, width: int, name: str) -> Any:
            options = {"gather_output": False, "skip_bias_add": False, "tp_comm_buffer_name": name, **shared}
            rows = block.num_attention_heads * width
            return backend.column_parallel_linear()(size, rows, init_method=config.init_method, **options)

        # Under SP each rank projects its own tokens down, so only the narrow latents are gathered.
        if block.q_norm:
            self.linear_q_down_proj = ReplicatedLinear(config, config.hidden_size, block.q_norm.size)
            self.q_layernorm = block.q_norm.module_spec(backend)(config=config)
            self.linear_q_up_proj = to_heads(block.q_norm.size, block.qk_head_dim, "q_up_proj")
        else:
            self.linear_q_proj = to_heads(config.hidden_size, block.qk_head_dim, "q_proj")
        width = block.kv_norm.size + block.qk_rope_head_dim
        self.linear_kv_down_proj = ReplicatedLinear(config, config.hidden_size, width)
        self.kv_layernorm = block.kv_norm.module_spec(backend)(config=config)
        self.linear_kv_up_proj = to_heads(block.kv_norm.size, block.qk_nope_head_dim + block.v_head_dim, "kv_up_proj")
        self.linear_proj = backend.row_parallel_linear()(
            block.num_attention_heads * block.v_head_dim,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            tp_comm_buffer_name="proj",
            **shared,
        )

    def forward(self, hidden: Tensor, forward_pass: ForwardPass) -> tuple[Tensor, None]:
        block, context = self.block, forward_pass.attention
        plain_query, rotary_query = self._queries(hidden).split([block.qk_nope_head_dim, block.qk_rope_head_dim], 2)
        latent, rotary_key = self.linear_kv_down_proj(hidden)[0].split([block.kv_norm.size, block.qk_rope_head_dim], 2)
        latent, rotary_key = self.kv_layernorm(latent), self._on_every_rank(rotary_key)
        rotary_query, rotary_key = (forward_pass.rotate(each, self.rope) for each in (rotary_query, rotary_key))
        settings = self.layer, block.scale, None, self.dropout if self.training else 0.0
        if context.phase == "decode":
            # The up-projection is linear, so it can act on the query and on the output instead of on the cache.
            to_keys, to_values = self._up_weight(latent).split([block.qk_nope_head_dim, block.v_head_dim], 1)
            query = torch.cat([_by_head(plain_query, to_keys), rotary_query], 2)
            key, value = self._cached(latent, rotary_key)
            attended = _by_head(context.attend(query, key, value, *settings), to_values.mT)
        else:
            if context.phase == "prefill":
                context.store(self.layer, *self._cached(latent, rotary_key))
            expanded = self.linear_kv_up_proj(latent)[0].view(len(rotary_key), self.heads, -1)
            plain_key, value = expanded.split([block.qk_nope_head_dim, block.v_head_dim], 2)
            query = torch.cat([plain_query, rotary_query], 2)
            key = torch.cat([plain_key, rotary_key.expand(-1, self.heads, -1)], 2)
            # A copy of the values lets the projection be freed before backward. Attention pads narrower ones anyway.
            value = value if block.v_head_dim < block.qk_head_dim else value.contiguous()
            attended = context.attend(query, key, value, *settings, stored=True)
        return self.linear_proj(attended.reshape(len(attended), 1, -1))[0], None

    def _queries(self, hidden: Tensor) -> Tensor:
        if self.block.q_norm:
            queries: Tensor = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)[0]))[0]
        else:
            queries = self.linear_q_proj(hidden)[0]
        return queries.view(len(queries), self.heads, -1)

    def _on_every_rank(self, own: Tensor) -> Tensor:
        """All tokens of a tensor that each TP rank's heads read, so that its gradient is summed over the ranks."""
        if self.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(own.contiguous(), group=self.group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(own, group=self.group)

    def _cached(self, latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
        latent = self._on_every_rank(latent)
        return torch.cat([latent, rotary_key], 2), latent

    def _up_weight(self, latent: Tensor) -> Tensor:
        """[heads, key and value channels, rank], with any adapter's update."""
        weight: Tensor = self.linear_kv_up_proj.weight
        for factors in getattr(self.linear_kv_up_proj, "lora", ()):
            weight = factors.merged(weight, slice(None))
        return weight.to(latent.dtype).unflatten(0, (self.heads, -1))


def _by_head(inputs: Tensor, matrices: Tensor) -> Tensor:
    """[t, heads, n] from [t, heads, m] and [heads, m, n]."""
    return torch.bmm(inputs.transpose(0, 1), matrices).transpose(0, 1)
