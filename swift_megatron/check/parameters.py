"""The parameters that one rank would hold, in the order in which Megatron lists them."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from swift_megatron.models.source import ModelSource
from swift_megatron.models.weights.mapping import MODULE_PATH, TABLE, Module, modules
from swift_megatron.parallel.layout import Layout


class Parameter(NamedTuple):
    """Attributes:
    tied: Whether another stage holds a copy, for which Megatron gives it a bucket of its own.
    """

    name: str
    elements: int
    trained: bool
    lora: bool = False
    expert: bool = False
    tied: bool = False


class _Fused(NamedTuple):
    """A Megatron module: its entry in `TABLE`, and the Hugging Face modules in it."""

    key: str
    expert: int | None
    parts: list[Module]


class Inventory:
    """Lists one model's parameters. It remembers each layer, because a search asks for many layouts."""

    def __init__(self, source: ModelSource) -> None:
        self.source, self.shape, self.adapter = source, source.architecture, source.adapter
        self._layers: dict[int | None, list[_Fused]] = defaultdict(list)
        for path, parts in itertools.groupby(modules(self.shape), key=lambda module: module.fused_into):
            match = MODULE_PATH.fullmatch(path)
            assert match is not None
            layer, key, expert, linear = match.groups()
            fused = _Fused(key + (linear or ""), int(expert) if expert else None, list(parts))
            self._layers[int(layer) if layer else None].append(fused)
        for layer_modules in self._layers.values():
            layer_modules.sort(key=lambda each: ("mlp" in each.key, each.expert or 0))
        self._dense, self._experts = functools.cache(self._list_dense), functools.cache(self._list_experts)

    def chunks(self, layout: Layout, stage: int) -> list[list[Parameter]]:
        counts = layout.chunk_layers(self.shape.num_layers)
        embedding, norm, head = (list(self._held(each, layout.tp)) for each in self._layers[None])
        if self.shape.tied:
            embedding = [each._replace(tied=layout.pp > 1) for each in embedding]
            head = embedding if layout.pp > 1 else []
        chunks = []
        for index in range(stage, len(counts), layout.pp):
            chunk = list(embedding) if index == 0 else []
            for layer in range(sum(counts[:index]), sum(counts[: index + 1])):
                chunk += self._dense(layer, layout.tp) + self._experts(layer, layout.ep, layout.etp)
            chunks.append(chunk + norm + head if index == len(counts) - 1 else chunk)
        return chunks

    def _list_dense(self, layer: int, tp: int) -> list[Parameter]:
        return [held for each in self._layers[layer] if each.expert is None for held in self._held(each, tp)]

    def _list_experts(self, layer: int, ep: int, etp: int) -> list[Parameter]:
        stacked = self.shape.experts.count // ep if self.shape.experts else 0
        first = [held for each in self._layers[layer] if each.expert == 0 for held in self._held(each, etp)]
        return [held._replace(elements=held.elements * stacked) for held in first]

    def _held(self, fused: _Fused, ranks: int) -> Iterator[Parameter]:
        """One rank's share of a module that `ranks` split: its weight, any bias, then each part's LoRA factors."""
        split, expert = "whole" if fused.parts[0].name == "score" else TABLE[fused.key][1], fused.expert is not None

        def local(shape: tuple[int, ...]) -> list[int]:
            axis = {"whole": None, "columns": 1}.get(split, 0)
            return [-(-size // ranks) if at == axis else size for at, size in enumerate(shape)]

        for tensors in zip(*(part.tensors.items() for part in fused.parts), strict=True):
            name, elements = tensors[0][0], sum(math.prod(local(shape)) for _, shape in tensors)
            yield Parameter(name, elements, self.source.trains(name), expert=expert)
        for part in fused.parts:
            if self.adapter and part.name in self.source.lora_targets.adapted:
                for factor, size in zip("AB", reversed(local(part.tensors[f"{part.name}.weight"])), strict=True):
                    yield Parameter(f"{part.name}.lora_{factor}", self.adapter.rank * size, True, True, expert)
