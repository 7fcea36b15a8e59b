import functools

from tests.vision import qwen

save, extra_inputs = functools.partial(qwen.save, "qwen3_5_moe"), qwen.extra_inputs
