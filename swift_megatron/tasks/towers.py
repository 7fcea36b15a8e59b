"""Decides which of a run's models get their vision towers."""

from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.data.images.processor import ImageProcessor, load_image_processor
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.source import ModelSource

# The heights and widths on which two processors are compared.
_SIZES = ((64, 64), (480, 640), (1500, 700), (4000, 4000))


def with_tower(
    source: ModelSource, flag: str, processor: ImageProcessor | None, *, has_images: bool, may_get_images: bool
) -> ModelSource:
    """Episodes may get images from their tools. A model that could not read one then goes without its tower."""
    if not (has_images or may_get_images):
        return source
    try:
        if processor is None or source.cannot_see:
            cause = source.cannot_see or "its folder has no processor that is supported"
            raise ModelError(f"{flag} {source.name} cannot read the rows' images: {cause}. Give a model that can.")
        processor.require_usable()
        return source.with_vision(processor)
    except (ConfigError, ModelError):
        if has_images:
            raise
        return source


def idle_flags(source: ModelSource, config: TrainConfig) -> list[str]:
    """A warning for each flag that asks something of a tower which the run does not have."""
    asked = {"freeze_vit false": not config.freeze_vit, "freeze_aligner false": not config.freeze_aligner}
    asked |= {name: getattr(config, name) is not None for name in ("vit_lr", "aligner_lr")}
    asked["lora_full_vit"] = config.lora_full_vit
    idle = [] if source.architecture.vision else [flag for flag, given in asked.items() if given]
    return [f"--{flag} has no effect, because no row has an image." for flag in idle]


def beside_policy(
    source: ModelSource, flag: str, tokenizer: Any, policy: ModelSource, config: TrainConfig, *, has_images: bool
) -> ModelSource:
    """A model that reads the policy's tokens has its own tower and pixels, but must give an image the same tokens."""
    vision = policy.architecture.vision
    if not (vision and vision.processor):
        return source
    processor = load_image_processor(config, tokenizer, source.folder)
    seeing = with_tower(source, flag, processor, has_images=has_images, may_get_images=True)
    if not (processor and seeing.architecture.vision) or _tokens(processor) == _tokens(vision.processor):
        return seeing
    if not has_images:
        return source
    raise ModelError(
        f"{flag} {source.name} gives an image other tokens than --model {policy.name} does, but must read the same "
        "ids. Give a model with the same image processor, or set one limit for both with --max_pixels."
    )


def _tokens(processor: ImageProcessor) -> list[Any]:
    measured = [processor.family.measure(processor.transformers, *size) for size in _SIZES]
    return [(length, grid, processor.family.text(grid)) for length, grid in measured]
