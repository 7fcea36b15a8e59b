"""A model's tower and aligner, known without their weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from swift_megatron.config import TrainConfig
from swift_megatron.models.blocks.base import Kind, WeightMap
from swift_megatron.models.vision.family import VisionFamily
from swift_megatron.types import Image

# The parts of a model, as the flags name them.
Part = Literal["llm", "vit", "aligner"]
# transformers keeps the tower in its base model, and ms-swift's Megatron names have it under `visual`.
BASE_MODEL, VISUAL = "model.", "visual."


@dataclass(frozen=True, eq=False)
class VisionSpec:
    """Its tensors have the names that transformers gives them in the whole model.

    Attributes:
        processor: Gives an image's pixels. None where the tower is built only for an adapter's sake.
    """

    family: VisionFamily
    weights: tuple[WeightMap, ...] = field(repr=False)
    processor: Any = field(default=None, repr=False)

    @classmethod
    def of(cls, family: VisionFamily, model: Any, processor: Any) -> "VisionSpec":
        """`model` is transformers' base model, which needs no weights."""
        return cls(family, tuple(_weights(family, model)), processor)

    def part_of(self, name: str) -> Part:
        """Of a Hugging Face tensor or module."""
        return part_of(type(self.family), name)

    def elements(self, part: Part, kind: Kind | None = None) -> int:
        maps = (each for each in self.weights if kind in (None, each.kind))
        shapes = (shape for each in maps for name, shape in each.shapes.items() if self.part_of(name) == part)
        return sum(map(math.prod, shapes))

    @property
    def tower_shape(self) -> tuple[int, int]:
        """Its layers, and their width."""
        tower = self.family.config.vision_config
        return getattr(tower, "depth", None) or tower.num_hidden_layers, getattr(tower, "embed_dim", tower.hidden_size)


def frozen_parts(config: TrainConfig) -> tuple[Part, ...]:
    flags: dict[Part, bool] = {"llm": config.freeze_llm, "vit": config.freeze_vit, "aligner": config.freeze_aligner}
    return tuple(part for part, frozen in flags.items() if frozen)


def part_of(family: type[VisionFamily], name: str) -> Part:
    def within(modules: tuple[str, ...]) -> bool:
        return f"{name}.".startswith(tuple(f"{BASE_MODEL}{each}." for each in modules))

    return "aligner" if within(family.aligner) else "vit" if within(family.vit) else "llm"


def tower_flops(vision: VisionSpec, images: list[Image]) -> int:
    """Of the forward matmuls, with each patch attending to all of its sequence."""
    (layers, width), of_patch = vision.tower_shape, vision.elements("vit", "linear")
    sequences = [count for image in images for count in vision.family.patches(image)]
    aligned = vision.elements("aligner") * sum(image.length for image in images)
    return 2 * (aligned + sum(count * (of_patch + 2 * layers * width * count) for count in sequences))


def _weights(family: VisionFamily, model: Any) -> Iterator[WeightMap]:
    from torch import nn

    kinds: dict[Any, Kind] = {nn.Linear: "linear", nn.Embedding: "table", (nn.Conv2d, nn.Conv3d): "convolution"}
    parameters = dict(model.named_parameters())
    for name, tensor in model.state_dict().items():
        if part_of(type(family), BASE_MODEL + name) != "llm":
            module = model.get_submodule(name.rpartition(".")[0])
            other: Kind = "gate" if tensor.dim() > 1 else "norm"
            kind = next((kind for types, kind in kinds.items() if isinstance(module, types)), other)
            shapes = {BASE_MODEL + name: tuple(tensor.shape)}
            yield WeightMap(VISUAL + name, shapes, kind, buffer=name not in parameters)
