"""The gated delta net, a recurrent layer that takes the place of attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.base import TP, ActivationSettings, Block, Divided, Shape, StateSpec, WeightMap

# About what a value head saves for each token, of a chunk's inverse and of its gates.
_CHUNK_AND_GATES = 64


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Block):
    """Each key head serves a run of value heads.

    Attributes:
        fused_projections: Whether the files hold `in_proj_qkvz` and `in_proj_ba`, whose rows go key head by key head.
    """

    name: str = "linear_attn"
    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_dim: int
    eps: float
    fused_projections: bool = False

    @property
    def values(self) -> int:
        return self.num_value_heads * self.value_head_dim

    @property
    def convolved(self) -> tuple[int, int, int]:
        """The channels of queries, keys and values."""
        keys = self.num_key_heads * self.key_head_dim
        return keys, keys, self.values

    @property
    def projected(self) -> tuple[int, int, int, int]:
        """The channels that are convolved, that gate the output, and that make beta and the decay."""
        return sum(self.convolved), self.values, self.num_value_heads, self.num_value_heads

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.delta_net import DeltaNet

        return ModuleSpec(DeltaNet, {"backend": backend, "block": self})

    def weights(self) -> Iterator[WeightMap]:
        for name in ("dt_bias", "A_log"):
            yield WeightMap(name, {name: (self.num_value_heads,)}, "gate", "rows")
        qkv, z, b, a = self.projected
        rows = {"qkvz": qkv + z, "ba": b + a} if self.fused_projections else {"qkv": qkv, "z": z, "b": b, "a": a}
        shapes: dict[str, Shape] = {f"in_proj_{name}.weight": (count, self.hidden_size) for name, count in rows.items()}
        sections = () if self.fused_projections else self.convolved
        yield WeightMap("in_proj.weight", shapes, "linear", "rows", self.num_key_heads, sections=sections)
        shapes = {"conv1d.weight": (qkv, 1, self.conv_kernel_dim)}
        yield WeightMap("conv1d.weight", shapes, "convolution", "rows", self.num_key_heads, sections=self.convolved)
        yield WeightMap("out_norm.weight", {"norm.weight": (self.value_head_dim,)}, "norm")
        yield WeightMap("out_proj.weight", {"out_proj.weight": (self.hidden_size, self.values)}, "linear", "columns")

    def divided(self) -> list[Divided]:
        return [(TP, self.num_key_heads, "linear-attention key heads")]

    def state(self) -> StateSpec:
        heads, channels = self.num_key_heads, sum(self.convolved) // self.num_key_heads
        return StateSpec(
            heads, self.num_value_heads, self.key_head_dim, self.value_head_dim, self.conv_kernel_dim - 1, channels
        )

    def flops(self) -> tuple[int, int]:
        # A token's key reads the state and writes it, and its query reads it.
        return 2 * self.hidden_size * (sum(self.projected) + self.values) + 6 * self.key_head_dim * self.values, 0

    def saved_activations(self, settings: ActivationSettings) -> float:
        convolved, values, heads = (each / settings.tp for each in self.projected[:3])
        # The projection, and the convolution's output; under CP also its exchanged input. Then the norm's input.
        saved = sum(self.projected) / settings.tp + convolved * (1 + (settings.cp > 1)) + values
        # In fp32: each token's update, and those few numbers.
        saved += (values + heads * _CHUNK_AND_GATES) * 4 / settings.itemsize
        readers = 2 if self.fused_projections else 4
        saved += settings.linear_input(self.hidden_size / settings.sequence_shards, readers, recomputable=True)
        return saved + settings.linear_input(values, 1)
