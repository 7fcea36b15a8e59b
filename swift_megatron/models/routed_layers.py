"""Which layers of a model choose experts, and the form in which their choices are kept."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_megatron.models.blocks.moe import MoE
from swift_megatron.models.spec import ModelSpec
from swift_megatron.types import ExpertIndices


@dataclass(frozen=True)
class RoutedLayers:
    """Attributes:
    layers: Their numbers, from 0, among the model's `num_layers`. `ExpertIndices` have a column for each.
    """

    layers: tuple[int, ...]
    num_layers: int
    num_experts: int
    top_k: int

    @classmethod
    def of(cls, architecture: ModelSpec) -> "RoutedLayers":
        assert architecture.experts
        mixtures = {index: each.mlp for index, each in enumerate(architecture.layers) if isinstance(each.mlp, MoE)}
        num_experts = max(each.num_experts for each in mixtures.values())
        return cls(tuple(mixtures), architecture.num_layers, num_experts, architecture.experts.top_k)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.num_experts <= 256 else np.int16)

    def zeros(self, tokens: int, columns: int | None = None) -> ExpertIndices:
        return np.zeros((tokens, len(self.layers) if columns is None else columns, self.top_k), self.dtype)

    def columns(self, chunks: Iterable[Any]) -> list[int]:
        """Those of the layers that these pipeline chunks hold."""
        held = {layer.layer_number - 1 for chunk in chunks for layer in chunk.decoder.layers}
        return [column for column, layer in enumerate(self.layers) if layer in held]

    def joined(self, parts: Iterable[tuple[list[int], ExpertIndices]]) -> ExpertIndices:
        """All columns, from each pipeline stage's columns and their indices."""
        columns, indices = zip(*parts, strict=True)
        return np.concatenate(indices, axis=1)[:, np.argsort(np.concatenate(columns))]

    def digests(self, indices: ExpertIndices, columns: Iterable[int] | None = None) -> NDArray[np.int32]:
        """[tokens] sums of a random number for each choice: their order does not count, and stages' digests add up."""
        codes = np.random.default_rng(0).integers(-(2**31), 2**31, (len(self.layers), self.num_experts), np.int32)
        digests = np.zeros(len(indices), np.int32)
        for place, column in enumerate(range(len(self.layers)) if columns is None else columns):
            digests += codes[column][indices[:, place]].sum(1, dtype=np.int32)
        return digests
