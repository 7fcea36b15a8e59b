"""Multi-head latent attention (DeepSeek-AI, 2024)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.base import TP, ActivationSettings, Block, Divided, WeightMap
from swift_megatron.models.blocks.cache import KVSpec
from swift_megatron.models.blocks.norm import Norm


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Block):
    """Every head's key and value come from one normed latent. A key ends with a rotary part that all heads share.

    Attributes:
        q_norm: The norm of the queries' own latent, whose size is its rank; None if they have one projection.
        kv_norm: Likewise for the latent of keys and values.
        scale: The factor on the scores.
        interleaved: Whether neighbouring rotary channels form the pairs.
    """

    name: str = "self_attn"
    hidden_size: int
    num_attention_heads: int
    q_norm: Norm | None
    kv_norm: Norm
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    scale: float
    interleaved: bool

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.latent_attention import LatentSelfAttention

        return ModuleSpec(LatentSelfAttention, {"backend": backend, "block": self})

    def config_options(self) -> dict[str, Any]:
        heads = self.num_attention_heads
        return {"num_attention_heads": heads, "num_query_groups": heads, "kv_channels": self.qk_head_dim}

    def weights(self) -> Iterator[WeightMap]:
        hidden, heads, rank = self.hidden_size, self.num_attention_heads, self.kv_norm.size
        queries, expanded = heads * self.qk_head_dim, heads * (self.qk_nope_head_dim + self.v_head_dim)
        if self.q_norm:
            yield WeightMap("linear_q_down_proj.weight", {"q_a_proj.weight": (self.q_norm.size, hidden)}, "linear")
            yield from self.q_norm.weights_at("q_layernorm")
            shapes = {"q_b_proj.weight": (queries, self.q_norm.size)}
            yield WeightMap("linear_q_up_proj.weight", shapes, "linear", "rows")
        else:
            yield WeightMap("linear_q_proj.weight", {"q_proj.weight": (queries, hidden)}, "linear", "rows")
        shapes = {"kv_a_proj_with_mqa.weight": (rank + self.qk_rope_head_dim, hidden)}
        yield WeightMap("linear_kv_down_proj.weight", shapes, "linear")
        yield from self.kv_norm.weights_at("kv_layernorm")
        yield WeightMap("linear_kv_up_proj.weight", {"kv_b_proj.weight": (expanded, rank)}, "linear", "rows")
        yield WeightMap("linear_proj.weight", {"o_proj.weight": (hidden, heads * self.v_head_dim)}, "linear", "columns")

    def divided(self) -> list[Divided]:
        return [(TP, self.num_attention_heads, "attention heads")]

    def cache(self) -> KVSpec:
        """To a decode step the latent is one head's value, and with the rotary part its key."""
        return KVSpec(1, self.kv_norm.size + self.qk_rope_head_dim, self.kv_norm.size)

    def flops(self) -> tuple[int, int]:
        matrices = (shape for each in self.weights() if each.kind == "linear" for shape in each.shapes.values())
        per_pair = 2 * self.num_attention_heads * (self.qk_head_dim + self.v_head_dim)
        return 2 * sum(rows * columns for rows, columns in matrices), per_pair

    def saved_activations(self, settings: ActivationSettings) -> float:
        heads, shards = self.num_attention_heads / settings.tp, settings.sequence_shards
        # Queries and the output, and keys and values from every CP rank, all padded to one width.
        saved = 2 * heads * max(self.qk_head_dim, self.v_head_dim) * (1 + settings.cp)
        saved += settings.linear_input(self.hidden_size / shards, 2, recomputable=True)
        for norm in filter(None, (self.q_norm, self.kv_norm)):
            saved += norm.saved_activations(settings) + settings.linear_input(norm.size / shards, 1)
        copied = settings.attention_dropout or self.v_head_dim < self.qk_head_dim
        return saved + settings.linear_input(heads * self.v_head_dim * copied, 1)

    def backward_activations(self, settings: ActivationSettings) -> float:
        width = self.num_attention_heads / settings.tp * max(self.qk_head_dim, self.v_head_dim)
        return settings.attention_backward(width, width)
