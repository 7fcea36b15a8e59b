"""Grouped-query attention."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.base import TP, ActivationSettings, Block, Divided, Shape, WeightMap
from swift_megatron.models.blocks.cache import KVSpec
from swift_megatron.models.blocks.norm import Norm, NormAcrossHeads


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    """Attributes:
    scale: The factor on the scores; None for 1 / sqrt(head_dim).
    window: The sliding window, or None for full attention.
    rope: The layer's key in the config's `rope_parameters`, or None if those serve every layer.
    qk_norms: The norms of queries and keys: a `Norm` of each head, or a `NormAcrossHeads`.
    output_gate: Whether `q_proj` follows each head's query with a sigmoid gate on that head's output.
    sinks: Whether each head has a trained logit that takes part in its softmax and has no value.
    softcap: The bound to which a tanh squeezes the scores.
    query_scaling: A beta and a period, with which a query grows by 1 + beta log(1 + position // period).
    two_way: Whether an image's tokens also see its later tokens.
    fused_qkv: Whether the files hold one `qkv_proj`.
    k_eq_v: Whether the keys, before their norm and rope, also serve as the values.
    shares_kv: Whether later layers with the same `rope` read this one's keys and values.
    kv_source: The index of the layer whose keys and values it reads in place of its own.
    """

    name: str = "self_attn"
    hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    head_dim: int
    scale: float | None = None
    window: int | None = None
    rope: str | None = None
    use_rope: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: tuple[Norm, ...] = ()
    value_norm: Norm | None = None
    output_gate: bool = False
    sinks: bool = False
    softcap: float | None = None
    query_scaling: tuple[float, int] | None = None
    two_way: bool = False
    fused_qkv: bool = False
    k_eq_v: bool = False
    shares_kv: bool = False
    kv_source: int | None = None

    @functools.cached_property
    def projected(self) -> dict[str, int]:
        """The rows of each projection of the input."""
        queries, keys = self._widths
        others = [] if self.kv_source is not None else ["k_proj"] if self.k_eq_v else ["k_proj", "v_proj"]
        return {"q_proj": queries * (1 + self.output_gate)} | dict.fromkeys(others, keys)

    @property
    def norms(self) -> dict[str, Norm]:
        """Those of the projections that this layer makes, by the names of their Megatron modules."""
        norms = dict(zip(("q_layernorm", "k_layernorm"), self.qk_norms, strict=False))
        norms |= {"v_layernorm": self.value_norm} if self.value_norm else {}
        return {path: norm for path, norm in norms.items() if self.kv_source is None or path == "q_layernorm"}

    @property
    def shared_names(self) -> tuple[str, str]:
        return f"keys of {self.rope}", f"values of {self.rope}"

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.attention import SelfAttention

        return ModuleSpec(SelfAttention, {"backend": backend, "block": self})

    def config_options(self) -> dict[str, Any]:
        by_head = any(not isinstance(norm, NormAcrossHeads) for norm in self.qk_norms)
        return {
            "num_attention_heads": self.num_attention_heads,
            "num_query_groups": self.num_query_groups,
            "kv_channels": self.head_dim,
            "add_qkv_bias": self.qkv_bias,
        } | ({"qk_layernorm": True} if by_head else {})

    def weights(self) -> Iterator[WeightMap]:
        if self.sinks:
            yield WeightMap("sinks", {"sinks": (self.num_attention_heads,)}, "gate", "rows")
        columns: dict[str, Shape] = {"weight": (self.hidden_size,)} | ({"bias": ()} if self.qkv_bias else {})
        sections = tuple(self.projected.values()) if self.fused_qkv else ()
        rows = {"qkv_proj": sum(sections)} if self.fused_qkv else self.projected
        for leaf, rest in columns.items():
            shapes = {f"{name}.{leaf}": (count, *rest) for name, count in rows.items()}
            groups = self.num_query_groups
            yield WeightMap(f"linear_qkv.{leaf}", shapes, "linear", "rows", groups=groups, sections=sections)
        output = self.hidden_size, self._widths[0]
        yield WeightMap("linear_proj.weight", {"o_proj.weight": output}, "linear", "columns")
        if self.output_bias:
            yield WeightMap("linear_proj.bias", {"o_proj.bias": output[:1]}, "linear")
        for path, norm in self.norms.items():
            yield from norm.weights_at(path)

    def divided(self) -> list[Divided]:
        return [(TP, self.num_attention_heads, "attention heads"), (TP, self.num_query_groups, "key-value groups")]

    def cache(self) -> KVSpec:
        return KVSpec(self.num_query_groups, self.head_dim, window=self.window)

    def flops(self) -> tuple[int, int]:
        queries = self._widths[0]
        return 2 * self.hidden_size * (sum(self.projected.values()) + queries), 4 * queries

    def saved_activations(self, settings: ActivationSettings) -> float:
        queries, keys = (width / settings.tp for width in self._widths)
        # Rotated queries, the output, and keys and values from every CP rank.
        saved = 2 * queries + 2 * keys * settings.cp * (self.kv_source is None or settings.cp > 1)
        # Norms keep the fused projection alive.
        saved += sum(self.projected.values()) / settings.tp * bool(self.qk_norms) + queries * self.output_gate
        readers = 1 if self.fused_qkv else len(self.projected)
        saved += settings.linear_input(self.hidden_size / settings.sequence_shards, readers, recomputable=True)
        # Masked attention runs span by span, and the output projection reads a joined copy, as it does a gated one.
        masked = settings.attention_dropout or bool(self.softcap or (self.window and settings.masks_windows))
        return saved + settings.linear_input(queries * (masked or self.output_gate), 1)

    def backward_activations(self, settings: ActivationSettings) -> float:
        return settings.attention_backward(*(width / settings.tp for width in self._widths))

    @property
    def _widths(self) -> tuple[int, int]:
        return self.num_attention_heads * self.head_dim, self.num_query_groups * self.head_dim
