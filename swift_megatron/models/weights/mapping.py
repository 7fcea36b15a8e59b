"""A model's weight mapping, seen from Hugging Face's side. Nothing here imports Megatron."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from swift_megatron.errors import ModelError
from swift_megatron.models.blocks.base import Kind, Shape
from swift_megatron.models.spec import HEAD, ModelSpec
from swift_megatron.models.vision.spec import Part

MISMATCH = "Check that the weights and their config belong together."


@dataclass(frozen=True)
class Module:
    """A Hugging Face module.

    Attributes:
        fused_into: The Megatron module that holds it, with layers and experts numbered as on one rank. An expert
            has the name that Megatron gives it, though a rank stacks all of its experts.
        tensors: The name and shape of each of its parameters.
    """

    name: str
    fused_into: str
    kind: Kind
    tensors: dict[str, Shape]
    part: Part = "llm"


def modules(architecture: ModelSpec) -> Iterator[Module]:
    """Those that have parameters. A tied head is listed like any other."""
    found: dict[str, Module] = {}
    for each in (each for each in architecture.weights() if not each.buffer):
        for expert in range(each.experts or 1):
            path = each.path.rpartition(".")[0].replace(".experts.", f".experts.local_experts.{expert}.")
            for tensor, shape in each.shapes_of(expert).items():
                name = tensor.rpartition(".")[0]
                if each.kind == "head" and name in found:
                    # A hosted head's bias is listed before its weight.
                    found[name] = Module(name, path, each.kind, found[name].tensors)
                found.setdefault(name, Module(name, path, each.kind, {}, architecture.part_of(name))).tensors[
                    tensor
                ] = shape
    return iter(found.values())


def tensor_shapes(architecture: ModelSpec) -> dict[str, Shape]:
    listed = (each.shapes_of(expert) for each in architecture.weights() for expert in range(each.experts or 1))
    return {name: shape for shapes in listed for name, shape in shapes.items()}


def end_names(architecture: ModelSpec) -> tuple[str, str]:
    """Of the embedding's matrix, and of a language model's head, which a tied model may hold in its place."""
    ends: dict[str, str] = {}
    for each in architecture.weights():
        ends.setdefault(each.kind, next(iter(each.shapes)))
    return ends["embedding"], ends.get("head", HEAD) if architecture.head == "vocabulary" else HEAD


def check_tensors(folder: Path, stored: Mapping[str, Shape], wanted: Mapping[str, Shape], remedy: str) -> None:
    for name in sorted(wanted.keys() | stored.keys()):
        if name not in stored:
            raise ModelError(f"{folder} lacks the tensor {name}. {remedy}")
        if name not in wanted:
            raise ModelError(f"{folder} holds the tensor {name}, which this model has no place for. {remedy}")
        if stored[name] != wanted[name]:
            raise ModelError(f"{folder}: {name} has shape {stored[name]}, not {wanted[name]}. {remedy}")
