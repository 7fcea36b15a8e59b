import json
from pathlib import Path

from transformers import AutoConfig

from tests.support.models import text_sizes
from tests.vision.support import vision_tokenizer

TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


def save_processor(folder, tokens, image_text, processor, images):
    """Gemma's processors read their special tokens from the tokenizer, by name."""
    tokenizer = vision_tokenizer(image_text, list(tokens.values()))
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | tokens | {"extra_special_tokens": tokens}))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    named = {"processor_class": processor["processor_class"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(named | images))
    return tokenizer


def text_options(name):
    """Those of the small text model of this name."""
    return json.loads((Path(__file__).parents[2] / "support" / "families" / f"{name}.json").read_text())


def save(folder, **options):
    """An image has 16 tokens, and the window 7."""
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 16}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}
    tokenizer = save_processor(folder, TOKENS, TOKENS["boi_token"], processor, images)
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = text_sizes(tokenizer) | text_options("gemma3_text-windows")
    return AutoConfig.for_model(
        "gemma3",
        text_config=text | options,
        vision_config=tower | {"image_size": 16, "patch_size": 2, "vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in TOKENS.items()},
    )


def extra_inputs(config, ids):
    return {"token_type_ids": (ids == config.image_token_id).long()}
