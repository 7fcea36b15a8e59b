"""Finds the tensors of multi-token-prediction layers among those of a checkpoint that transformers ignores."""

from collections import defaultdict
from dataclasses import dataclass

from swift_megatron.models.blocks.base import Shape, WeightMap
from swift_megatron.models.blocks.mtp import MultiTokenPrediction
from swift_megatron.models.files.conversions import Conversion, Renamed, Stacked
from swift_megatron.models.files.skeleton import expert_rows
from swift_megatron.models.files.tensor_files import TensorFiles
from swift_megatron.models.weights.mapping import MISMATCH, check_tensors


@dataclass(frozen=True)
class MtpTensors:
    """Attributes:
    conversions: How each of the layers' tensors is stored, or will be if it is new.
    shapes: Of those that are stored.
    stored: The names in the checkpoint that hold them.
    """

    conversions: dict[str, Conversion]
    shapes: dict[str, Shape]
    stored: set[str]

    @classmethod
    def find(cls, mtp: MultiTokenPrediction, files: TensorFiles, ignored: list[str], prefix: str) -> "MtpTensors":
        """A layer must be there whole or not at all. `prefix` is what the checkpoint has in place of "model."."""
        present = {name: files.shapes[name] for name in ignored}
        by_layer: dict[int, list[tuple[Renamed | Stacked, Shape, Shape]]] = defaultdict(list)
        for each in mtp.weights():
            layer = by_layer[mtp.layers_needed(next(iter(each.shapes)))]
            stack = _stack(each, prefix) if each.experts else None
            if stack and stack.stored in present:
                layer.append((stack, stack.shape, next(iter(each.shapes.values()))))
                continue
            for expert in range(each.experts or 1):
                shapes = each.shapes_of(expert).items()
                layer += [(Renamed(name, stored_as(name, prefix)), shape, shape) for name, shape in shapes]
        found = cls({}, {}, set())
        for layer in by_layer.values():
            found.conversions.update({name: conversion for conversion, _, _ in layer for name in conversion.names})
            wanted = {conversion.stored: shape for conversion, shape, _ in layer}
            if held := {name: present[name] for name in wanted if name in present}:
                check_tensors(files.folder, held, wanted, MISMATCH)
                found.shapes.update({name: shape for conversion, _, shape in layer for name in conversion.names})
                found.stored.update(held)
        return found


def stored_as(name: str, prefix: str) -> str:
    return prefix + name.removeprefix("model.") if name.startswith("model.") else name


def _stack(each: WeightMap, prefix: str) -> Stacked:
    """Some checkpoints hold a layer's experts in two tensors, as transformers does in memory."""
    first, (rows, columns) = next(iter(each.shapes.items()))
    parts = expert_rows(rows, len(each.shapes), interleaved=False)
    name = first.partition("{expert}")[0] + ("gate_up_proj" if len(parts) == 2 else "down_proj")
    views: dict[str, tuple[int | range, ...]] = {
        tensor: (expert, part, range(columns))
        for expert in range(each.experts)
        for tensor, part in zip(each.shapes_of(expert), parts, strict=True)
    }
    return Stacked(stored_as(name, prefix), (each.experts, rows * len(parts), columns), views)
