import functools

from tests.vision import qwen

save, extra_inputs = functools.partial(qwen.save, "qwen2_vl"), qwen.extra_inputs
