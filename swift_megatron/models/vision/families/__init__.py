"""The vision-language models that can read images, by `model_type`."""

from swift_megatron.models.vision.families.gemma3 import Gemma3
from swift_megatron.models.vision.families.gemma4 import Gemma4
from swift_megatron.models.vision.families.idefics3 import Idefics3
from swift_megatron.models.vision.families.qwen_vl import Qwen2_5VL, Qwen2VL, Qwen3_5, Qwen3VL
from swift_megatron.models.vision.family import VisionFamily

VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen2_5VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen3_5": Qwen3_5,
    "qwen3_5_moe": Qwen3_5,
}
