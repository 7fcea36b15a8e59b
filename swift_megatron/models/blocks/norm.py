"""RMS norm."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.base import ActivationSettings, Block, WeightMap


@dataclass(frozen=True, kw_only=True)
class Norm(Block):
    """If `zero_centered`, it multiplies by 1 + weight. Without `with_scale` it has no weight."""

    size: int
    eps: float
    zero_centered: bool = False
    with_scale: bool = True

    def module_spec(self, backend: Any) -> Any:
        from megatron.core.transformer.spec_utils import ModuleSpec

        from swift_megatron.models.layers.decoder_layer import RMSNorm

        options = {"zero_centered": self.zero_centered, "with_scale": self.with_scale}
        return ModuleSpec(RMSNorm, {"size": self.size, "epsilon": self.eps, **options})

    def weights(self) -> list[WeightMap]:
        return [WeightMap("weight", {"weight": (self.size,)}, "norm")] * self.with_scale

    def saved_activations(self, settings: ActivationSettings) -> float:
        return self.size / settings.sequence_shards


class NormAcrossHeads(Norm):
    """One norm over all heads' queries or keys, whose `size` TP splits with the heads."""

    def module_spec(self, backend: Any) -> Any:
        from swift_megatron.models.layers.decoder_layer import RMSNormAcrossHeads

        return dataclasses.replace(super().module_spec(backend), module=RMSNormAcrossHeads)

    def weights(self) -> list[WeightMap]:
        return [dataclasses.replace(each, split="rows") for each in super().weights()]
