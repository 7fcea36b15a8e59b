"""Gemma 3: SigLIP on a square of one size, and a projector that averages neighbouring patches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from swift_megatron.models.vision.family import VisionFamily
from swift_megatron.types import Image

if TYPE_CHECKING:
    from torch import Tensor


class Gemma3(VisionFamily):
    vit, aligner, aligns_apart = ("vision_tower",), ("multi_modal_projector",), True

    def encode(self, model: Any, pixels: Mapping[str, Tensor]) -> Tensor:
        return model.vision_tower(pixel_values=pixels["pixel_values"].flatten(0, -4)).last_hidden_state

    def align(self, model: Any, encoded: Tensor) -> Tensor:
        return model.multi_modal_projector(encoded).flatten(0, 1)

    def patches(self, image: Image) -> list[int]:
        tower = self.config.vision_config
        return [(tower.image_size // tower.patch_size) ** 2] * (image.length // self.config.mm_tokens_per_image)
