"""The vision-language models that can read images, by `model_type`."""

from swift_megatron.models.vision.families.gemma3 import Gemma3
from swift_megatron.models.vision.families.gemma4 import Gemma4
from swift_megatron.models.vision.families.idefics3 import Idefics3
from swift_megatron.models.vision.family import VisionFamily

VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
}
