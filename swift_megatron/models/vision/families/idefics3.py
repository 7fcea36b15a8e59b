"""Idefics3 and SmolVLM: SigLIP on square tiles, and a connector that merges neighbouring patches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from swift_megatron.models.vision.family import VisionFamily
from swift_megatron.types import Image

if TYPE_CHECKING:
    from torch import Tensor


class Idefics3(VisionFamily):
    vit, aligner, aligns_apart = ("vision_model",), ("connector",), True

    def encode(self, model: Any, pixels: Mapping[str, Tensor]) -> Tensor:
        tiles, patches = pixels["pixel_values"].flatten(0, -4), None
        if (mask := pixels.get("pixel_attention_mask")) is not None:
            size = self.config.vision_config.patch_size
            patches = mask.flatten(0, -3).unfold(1, size, size).unfold(2, size, size).sum((-1, -2)) > 0
        return model.vision_model(pixel_values=tiles, patch_attention_mask=patches).last_hidden_state

    def align(self, model: Any, encoded: Tensor) -> Tensor:
        return model.connector(encoded).flatten(0, 1)

    def patches(self, image: Image) -> list[int]:
        tower = self.config.vision_config
        of_tile = (tower.image_size // tower.patch_size) ** 2
        return [of_tile] * (image.length * self.config.scale_factor**2 // of_tile)
