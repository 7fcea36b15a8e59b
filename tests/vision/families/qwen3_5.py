import functools

from tests.vision import qwen

save, extra_inputs = functools.partial(qwen.save, "qwen3_5"), qwen.extra_inputs
