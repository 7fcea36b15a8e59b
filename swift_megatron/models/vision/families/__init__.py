"""The vision-language models that can read images, by `model_type`."""

from swift_megatron.models.vision.families.idefics3 import Idefics3
from swift_megatron.models.vision.family import VisionFamily

VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "idefics3": Idefics3,
}
