from tests.vision.families.gemma3 import text_options
from tests.vision.families.gemma4 import adjust, extra_inputs, save_with

__all__ = ["extra_inputs", "adjust", "save"]


def save(folder, **options):
    """As the large published models are: two-way in the sliding layers, and with standardised features."""
    text = text_options("gemma4_text-moe") | {"use_bidirectional_attention": "vision", "pad_token_id": 2}
    return save_with(folder, text | options, {"standardize": True})
