"""What each family's processor writes for an image.

transformers' combined processors need torchvision for video, so only their image processors are used.
"""

import math
from typing import Any, ClassVar

from swift_megatron.data.images.limits import QWEN_VARIABLES, Limits
from swift_megatron.errors import ConfigError

Grid = tuple[int, ...]


class Family:
    """Attributes:
    processor: The module and the class of transformers' image processor that needs only Pillow.
    placeholder: The token that takes one row of the tower's output.
    frame: The other tokens that open and close an image.
    inputs: What transformers' model takes of the image processor's output.
    variables: The environment variables that have an effect.
    """

    processor: ClassVar[tuple[str, str]]
    placeholder: str
    frame: tuple[str, ...]
    inputs: ClassVar[tuple[str, ...]]
    variables: ClassVar[tuple[str, ...]] = ()
    arguments: ClassVar[dict[str, Any]] = {}

    def __init__(self, model_config: dict[str, Any], tokenizer: Any) -> None:
        self.model_config = model_config

    def limited(self, processor: Any, limits: Limits) -> dict[str, Any]:
        """The image processor's settings that the limits change."""
        return {}

    def measure(self, processor: Any, height: int, width: int) -> tuple[int, Grid]:
        """`Image.length` and `Image.grid`. Raises ValueError for a shape that the processor refuses."""
        raise NotImplementedError

    def text(self, grid: Grid) -> str:
        """With one placeholder for each run of them. An image's runs are equally long."""
        return self.placeholder.join(self.frame)


class Qwen(Family):
    """The grid is `image_grid_thw`, which counts patches."""

    processor = ("qwen2_vl.image_processing_pil_qwen2_vl", "Qwen2VLImageProcessorPil")
    placeholder, frame = "<|image_pad|>", ("<|vision_start|>", "<|vision_end|>")
    inputs = ("pixel_values", "image_grid_thw")
    variables = QWEN_VARIABLES

    def limited(self, processor: Any, limits: Limits) -> dict[str, Any]:
        per_token, own = (processor.patch_size * processor.merge_size) ** 2, processor.size
        most = int(min(limits.pixels("MAX", per_token) or own["longest_edge"], limits.max_pixels or math.inf))
        least = limits.pixels("MIN", per_token)
        if least and least > most:
            raise ConfigError(
                f"MIN_PIXELS or IMAGE_MIN_TOKEN_NUM asks for {least:,} pixels, more than the most, {most:,}. Lower it."
            )
        least = least or min(own["shortest_edge"], most)
        if (least, most) == (own["shortest_edge"], own["longest_edge"]):
            return {}
        # Older files give the same two numbers under these names, which then come first.
        return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}

    def measure(self, processor: Any, height: int, width: int) -> tuple[int, Grid]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        patch, merge, size = processor.patch_size, processor.merge_size, processor.size
        height, width = smart_resize(height, width, patch * merge, size["shortest_edge"], size["longest_edge"])
        return height * width // (patch * merge) ** 2, (1, height // patch, width // patch)


class Idefics3(Family):
    """The grid is the rows and columns of tiles, which a view of the whole follows. (0, 0) has only that view."""

    processor = ("idefics3.image_processing_pil_idefics3", "Idefics3ImageProcessorPil")
    placeholder, frame = "<image>", ("<fake_token_around_image>",)
    inputs = ("pixel_values", "pixel_attention_mask")

    def limited(self, processor: Any, limits: Limits) -> dict[str, Any]:
        if limits.max_pixels is None:
            return {}
        tile = processor.max_image_size["longest_edge"]
        edge = max(1, math.isqrt(limits.max_pixels) // tile) * tile
        return {"size": {"longest_edge": edge}} if edge < processor.size["longest_edge"] else {}

    def measure(self, processor: Any, height: int, width: int) -> tuple[int, Grid]:
        _, rows, columns = processor.get_number_of_image_patches(height, width, {})
        patches = processor.max_image_size["longest_edge"] // self.model_config["vision_config"].get("patch_size", 32)
        return (rows * columns + 1) * (patches // self.model_config.get("scale_factor", 2)) ** 2, (rows, columns)

    def text(self, grid: Grid) -> str:
        (rows, columns), (edge,) = grid, self.frame
        tiles = "".join(
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{self.placeholder}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return tiles + "\n" * bool(rows) + f"{edge}<global-img>{self.placeholder}{edge}"


class _Gemma(Family):
    def __init__(self, model_config: dict[str, Any], tokenizer: Any) -> None:
        super().__init__(model_config, tokenizer)
        self.placeholder = getattr(tokenizer, "image_token", None) or self.placeholder
        names = zip(("boi_token", "eoi_token"), self.frame, strict=True)
        self.frame = tuple(getattr(tokenizer, name, None) or usual for name, usual in names)


class Gemma3(_Gemma):
    processor = ("gemma3.image_processing_pil_gemma3", "Gemma3ImageProcessorPil")
    placeholder, frame = "<image_soft_token>", ("<start_of_image>", "<end_of_image>")
    inputs = ("pixel_values",)
    arguments = {"do_pan_and_scan": False}

    def measure(self, processor: Any, height: int, width: int) -> tuple[int, Grid]:
        return self.model_config.get("mm_tokens_per_image", 256), ()

    def text(self, grid: Grid) -> str:
        return f"\n\n{super().text(grid)}\n\n"


class Gemma4(_Gemma):
    processor = ("gemma4.image_processing_pil_gemma4", "Gemma4ImageProcessorPil")
    placeholder, frame = "<|image|>", ("<|image>", "<image|>")
    inputs = ("pixel_values", "image_position_ids")
    _BUDGETS = (70, 140, 280, 560, 1120)

    def limited(self, processor: Any, limits: Limits) -> dict[str, Any]:
        if limits.max_pixels is None:
            return {}
        tokens = limits.max_pixels // (processor.patch_size * processor.pooling_kernel_size) ** 2
        budget = max((each for each in self._BUDGETS if each <= tokens), default=self._BUDGETS[0])
        return {"max_soft_tokens": budget} if budget < processor.max_soft_tokens else {}

    def measure(self, processor: Any, height: int, width: int) -> tuple[int, Grid]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pooled = processor.patch_size, processor.pooling_kernel_size
        patches = processor.max_soft_tokens * pooled**2
        height, width = get_aspect_ratio_preserving_size(height, width, patch, patches, pooled)
        return height * width // (patch * pooled) ** 2, (height // patch, width // patch)


FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
}
