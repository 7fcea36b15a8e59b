"""Grouped-query attention with a rotary embedding."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.base import TP, ActivationSettings, Block, Divided, Shape, WeightMap
from swift_megatron.models.blocks.cache import KVSpec
from swift_megatron.models.blocks.norm import Norm


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    """Attributes:
    scale: The factor on the scores; None for 1 / sqrt(head_dim).
    window: The sliding window, or None for full attention.
    rope: The layer's key in the config's `rope_parameters`, or None if those serve every layer.
    qk_norms: The norms of each head's queries and keys, or none.
    """

    name: str = "self_attn"
    hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    head_dim: int
    scale: float | None = None
    window: int | None = None
    rope: str | None = None
    qkv_bias: bool = False
    qk_norms: tuple[Norm, ...] = ()

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.attention import SelfAttention

        own = {"scale": self.scale or self.head_dim**-0.5, "window": self.window, "rope": self.rope}
        norms = [norm.module_spec(backend) for norm in self.qk_norms]
        return ModuleSpec(SelfAttention, {"backend": backend, "qk_norms": norms, **own})

    def config_options(self) -> dict[str, Any]:
        return {
            "num_attention_heads": self.num_attention_heads,
            "num_query_groups": self.num_query_groups,
            "kv_channels": self.head_dim,
            "add_qkv_bias": self.qkv_bias,
        } | ({"qk_layernorm": True} if self.qk_norms else {})

    def weights(self) -> Iterator[WeightMap]:
        queries, keys = self._widths
        columns: dict[str, Shape] = {"weight": (self.hidden_size,)} | ({"bias": ()} if self.qkv_bias else {})
        for leaf, rest in columns.items():
            shapes = {f"{each}_proj.{leaf}": (queries if each == "q" else keys, *rest) for each in "qkv"}
            yield WeightMap(f"linear_qkv.{leaf}", shapes, "linear", "rows", groups=self.num_query_groups)
        yield WeightMap("linear_proj.weight", {"o_proj.weight": (self.hidden_size, queries)}, "linear", "columns")
        for path, norm in zip(("q_layernorm", "k_layernorm"), self.qk_norms, strict=False):
            yield from norm.weights_at(path)

    def divided(self) -> list[Divided]:
        return [(TP, self.num_attention_heads, "attention heads"), (TP, self.num_query_groups, "key-value groups")]

    def cache(self) -> KVSpec:
        return KVSpec(self.num_query_groups, self.head_dim)

    def flops(self) -> tuple[int, int]:
        queries, keys = self._widths
        return 4 * self.hidden_size * (queries + keys), 4 * queries

    def saved_activations(self, settings: ActivationSettings) -> float:
        queries, keys = (width / settings.tp for width in self._widths)
        # Rotated queries, the output, and keys and values from every CP rank. Norms keep the fused projection alive.
        saved = 2 * queries + 2 * keys * settings.cp + (queries + 2 * keys) * bool(self.qk_norms)
        saved += settings.linear_input(self.hidden_size / settings.sequence_shards, 3, recomputable=True)
        # Masked attention runs span by span, and the output projection reads a joined copy.
        masked = settings.attention_dropout or (self.window is not None and settings.masks_windows)
        return saved + settings.linear_input(queries * masked, 1)

    @property
    def _widths(self) -> tuple[int, int]:
        return self.num_attention_heads * self.head_dim, self.num_query_groups * self.head_dim
