import json

from transformers import AutoConfig

from tests.support.models import text_sizes
from tests.vision.support import vision_tokenizer

TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


def save(folder, **options):
    """An image has up to 2 x 2 tiles and one of the whole, with 4 tokens each."""
    specials = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *TILES]
    tokenizer = vision_tokenizer("<image>", specials)
    tokenizer.save_pretrained(folder)
    processor = {"processor_class": "Idefics3Processor"}
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 32},
        "max_image_size": {"longest_edge": 16},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | images))
    (folder / "processor_config.json").write_text(json.dumps(processor | {"image_seq_len": 4}))
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return AutoConfig.for_model(
        "idefics3",
        text_config={"model_type": "llama"} | text_sizes(tokenizer) | options,
        vision_config=tower | {"image_size": 16, "patch_size": 4},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        tie_word_embeddings=False,
    )
