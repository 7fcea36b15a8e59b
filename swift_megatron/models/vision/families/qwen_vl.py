"""Qwen's vision-language models: a tower that reads an image whole at its own shape, and a rope over three axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from swift_megatron.errors import ConfigError
from swift_megatron.models.layers.multimodal_rope import MultimodalRope
from swift_megatron.models.vision.family import VisionFamily
from swift_megatron.types import Image

if TYPE_CHECKING:
    from torch import Tensor

_GRID = "image_grid_thw"
# The bounds of attention's spans, which transformers reads as Python numbers.
_WINDOW_BOUNDS = "cu_window_seqlens"


class Qwen2VL(VisionFamily):
    vit, on_host = ("visual",), (_GRID,)
    aligner: ClassVar[tuple[str, ...]] = ("visual.merger",)
    # transformers' own, for a config that names none.
    default_sections = (16, 24, 24)

    def encode(self, model: Any, pixels: Mapping[str, Tensor]) -> Tensor:
        """Whatever follows from the grid is computed on the host, so that nothing is read back from the device."""
        import torch

        from swift_megatron.utils.transfer import to_device

        patches, grid = pixels["pixel_values"], pixels[_GRID]
        tables = {
            name: table if name == _WINDOW_BOUNDS else to_device(table, patches.device)
            for name, table in self._tables(model.visual, grid).items()
        }
        output = model.visual(patches, grid_thw=grid, return_dict=True, **tables)
        return torch.cat([output.pooler_output, *(output.deepstack_features if self.deepstack else ())], dim=-1)

    def patches(self, image: Image) -> list[int]:
        return [image.length * self._merge_size**2]

    def text_model(self, architecture: Any) -> Any:
        if architecture.length_limit:
            raise ConfigError(
                f"The rope of this {self.config.model_type} model depends on a sequence's length, which is not "
                "supported with images. Choose a fixed --rope_scaling, such as yarn."
            )
        return architecture

    @property
    def mrope(self) -> MultimodalRope:
        return MultimodalRope(self._sections, interleaved=False, merge_size=self._merge_size)

    @property
    def _merge_size(self) -> int:
        return self.config.vision_config.spatial_merge_size

    @property
    def _sections(self) -> tuple[int, ...]:
        return tuple(self.config.text_config.rope_parameters.get("mrope_section", self.default_sections))

    def _tables(self, tower: Any, grid: Tensor) -> dict[str, Tensor]:
        from transformers.vision_utils import get_vision_position_ids

        return {"position_ids": get_vision_position_ids(grid, self._merge_size)}


class Qwen2_5VL(Qwen2VL):
    """Most of its tower's layers attend within square windows."""

    def patches(self, image: Image) -> list[int]:
        side = self.config.vision_config.window_size // self.config.vision_config.patch_size
        rows, columns = ([min(side, size - start) for start in range(0, size, side)] for size in image.grid[-2:])
        return [height * width for height in rows for width in columns]

    def _tables(self, tower: Any, grid: Tensor) -> dict[str, Tensor]:
        from transformers.vision_utils import get_vision_window_index

        order, bounds = get_vision_window_index(grid, self._merge_size, tower.window_size, tower.patch_size)
        return super()._tables(tower, grid) | {"window_index": order, _WINDOW_BOUNDS: bounds}


class Qwen3_5(Qwen2VL):
    """Its tower also has a table of positions, which is stretched to the image."""

    default_sections = (11, 11, 10)

    @property
    def mrope(self) -> MultimodalRope:
        return MultimodalRope(self._sections, interleaved=True, merge_size=self._merge_size)

    def _tables(self, tower: Any, grid: Tensor) -> dict[str, Tensor]:
        from transformers.vision_utils import get_vision_interpolation_indices_and_weights

        indices, weights = get_vision_interpolation_indices_and_weights(
            grid,
            tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=self._merge_size,
        )
        return super()._tables(tower, grid) | {"interp_indices": indices, "interp_weights": weights}


class Qwen3VL(Qwen3_5):
    """Some of its tower's layers have mergers of their own, whose outputs are the deepstack features."""

    aligner = ("visual.merger", "visual.deepstack_merger_list")
    default_sections = (24, 20, 20)

    @property
    def deepstack(self) -> int:
        tower = self.config.vision_config
        return len(set(tower.deepstack_visual_indexes) & set(range(tower.depth)))
