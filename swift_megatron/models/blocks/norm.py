"""RMS norm."""

from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.base import ActivationSettings, Block, WeightMap


@dataclass(frozen=True, kw_only=True)
class Norm(Block):
    """If `zero_centered`, it multiplies by 1 + weight."""

    size: int
    eps: float
    zero_centered: bool = False

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.decoder_layer import RMSNorm

        return ModuleSpec(RMSNorm, {"size": self.size, "epsilon": self.eps, "zero_centered": self.zero_centered})

    def weights(self) -> list[WeightMap]:
        return [WeightMap("weight", {"weight": (self.size,)}, "norm")]

    def saved_activations(self, settings: ActivationSettings) -> float:
        return self.size / settings.sequence_shards
