"""Gemma 4: a tower that keeps an image's proportions and pools its patches, and a linear embedder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from swift_megatron.models.vision.family import VisionFamily
from swift_megatron.types import Image

if TYPE_CHECKING:
    from torch import Tensor


class Gemma4(VisionFamily):
    vit, aligner, aligns_apart = ("vision_tower",), ("embed_vision",), True
    on_host = ("image_position_ids",)

    def encode(self, model: Any, pixels: Mapping[str, Tensor]) -> Tensor:
        patches, positions = (pixels[name].flatten(0, -2) for name in ("pixel_values", "image_position_ids"))
        # The processor pads every image to the same number of patches. Without those the tower needs no mask.
        real = int((positions[:, 0] >= 0).sum())
        return model.vision_tower(patches[None, :real], positions[None, :real].to(patches.device)).last_hidden_state

    def align(self, model: Any, encoded: Tensor) -> Tensor:
        return model.embed_vision(encoded)

    def patches(self, image: Image) -> list[int]:
        return [image.length * self.config.vision_config.pooling_kernel_size**2]

    @property
    def stand_in_id(self) -> int:
        """An image's per-layer inputs are those of padding, plus a projection of its features."""
        return self.config.text_config.pad_token_id or 0
