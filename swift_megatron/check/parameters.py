"""The parameters that one rank would hold, in the order in which Megatron lists them."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from swift_megatron.engine.muon.matrices import bands_of, takes_muon
from swift_megatron.models.blocks.base import Shape, WeightMap
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.layout import Layout


class Parameter(NamedTuple):
    """Attributes:
    tied: Whether another stage holds a copy, for which Megatron gives it a bucket of its own.
    matrix: The elements of the largest whole matrix that Muon would orthogonalise for it; 0 if it would take Adam.
    """

    name: str
    elements: int
    trained: bool
    lora: bool = False
    expert: bool = False
    tied: bool = False
    matrix: int = 0


class ModelParameters:
    """It remembers each layer's, because a search asks for many layouts."""

    def __init__(self, source: ModelSource) -> None:
        self.source, self.adapter = source, source.adapter
        # Stored buffers, such as a router's selection bias, are no parameters and take a few kilobytes.
        maps = [each for each in source.architecture.weights() if not each.buffer]
        self._maps: list[list[WeightMap]] = [[] for _ in source.architecture.layers]
        self._first: list[WeightMap] = []
        self._last: list[WeightMap] = []
        end = self._first
        for each in maps:
            if in_layer := re.match(r"decoder\.layers\.(\d+)\.", each.path):
                self._maps[int(in_layer[1])].append(each)
                end = self._last
            else:
                end.append(each)
        self._layer = functools.cache(lambda index, *sizes: list(self._held(self._maps[index], *sizes)))

    def chunks(self, layout: Layout, stage: int) -> list[list[Parameter]]:
        counts, sizes = layout.chunk_layers(len(self._maps)), (layout.tp, layout.ep, layout.etp)
        first, last = (list(self._held(end, *sizes)) for end in (self._first, self._last))
        if self.source.architecture.tied:
            first[0] = first[0]._replace(tied=layout.pp > 1)
            last = [*last[:-1], first[0]] if layout.pp > 1 else last[:-1]
        chunks = []
        for index in range(stage, len(counts), layout.pp):
            chunk = list(first) if index == 0 else []
            for layer in range(sum(counts[:index]), sum(counts[: index + 1])):
                chunk += self._layer(layer, *sizes)
            chunks.append(chunk + last if index == len(counts) - 1 else chunk)
        return chunks

    def _held(self, maps: Iterable[WeightMap], tp: int, ep: int, etp: int) -> Iterator[Parameter]:
        """One rank's share of each Megatron module: its own tensors, then the LoRA factors of each of its parts."""
        for _, module in itertools.groupby(maps, key=lambda each: each.path.rpartition(".")[0]):
            factors = []
            for each in module:
                expert, stacked = bool(each.experts), each.experts // ep or 1
                shapes = {name: _local(shape, each, etp if expert else tp) for name, shape in each.shapes_of(0).items()}
                first, elements = next(iter(shapes)), stacked * sum(map(math.prod, shapes.values()))
                yield Parameter(first, elements, self.source.trains(first), expert=expert, matrix=self._matrix(each))
                for name, shape in shapes.items():
                    for factor, size in self._factors(name.removesuffix(".weight"), shape):
                        whole = size * (etp if expert else tp) * (factor != "magnitude")
                        factors.append(
                            Parameter(f"{name}.lora_{factor}", stacked * size, True, True, expert, matrix=whole)
                        )
            yield from factors

    def _factors(self, module: str, shape: Shape) -> Iterator[tuple[str, int]]:
        if self.adapter and (spec := self.source.lora_targets.factors.get(module)):
            if not spec.a_of:
                yield "A", spec.rank * shape[1]
            yield "B", spec.rank * shape[0]
            if self.adapter.dora:
                yield "magnitude", shape[0]

    @staticmethod
    def _matrix(mapped: WeightMap) -> int:
        """Queries, keys and values count as one matrix, which is the larger case."""
        tensors = bands_of(mapped, 0, split_qkv=False) if takes_muon(mapped) else ()
        return max((band.matrix.elements for _, bands in tensors for band in bands), default=0)


def _local(shape: Shape, mapped: WeightMap, ranks: int) -> Shape:
    axis = {"whole": None, "columns": 1}.get(mapped.split, 0)
    return tuple(-(-size // ranks) if at == axis else size for at, size in enumerate(shape))
