"""Each family's real chat template with small settings, and transformers' combined processor as the oracle."""

import importlib
import json
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import transformers
import trl
from tokenizers import Tokenizer

from swift_megatron.types import with_placeholders
from tests.support.tokenizer import tiny_tokenizer


class Model(NamedTuple):
    model_type: str
    processor: str
    image_processor: str
    tokens: dict
    settings: dict
    config: dict = {}
    arguments: dict = {}


_QWEN = (
    "qwen2_vl.Qwen2VL",
    {"image_token": "<|image_pad|>", "": ["<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]},
    {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
)
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_IDEFICS = Model(
    "idefics3",
    "Idefics3",
    "idefics3.Idefics3",
    {"image_token": "<image>", "": ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_TILES]},
    {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
    {"vision_config": {"patch_size": 4}, "scale_factor": 2},
    {"image_seq_len": 4},
)
_GEMMA4 = Model(
    "gemma4",
    "Gemma4",
    "gemma4.Gemma4",
    {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "": ["<|turn>", "<turn|>"]}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    {"patch_size": 2, "max_soft_tokens": 140},
    arguments={"feature_extractor": None, "video_processor": None},
)
_NO_VIDEO = {"arguments": {"video_processor": None}}
# By the name of TRL's copy of the template.
MODELS = {
    "qwen2_5_vl": Model("qwen2_5_vl", "Qwen2_5_VL", *_QWEN, **_NO_VIDEO),
    "qwen3_vl": Model("qwen3_vl", "Qwen3VL", *_QWEN, **_NO_VIDEO),
    "qwen3_5_nothink": Model("qwen3_5", "Qwen3VL", *_QWEN, **_NO_VIDEO),
    "gemma3": Model(
        "gemma3",
        "Gemma3",
        "gemma3.Gemma3",
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        | {"": ["<start_of_turn>", "<end_of_turn>"]},
        {"size": {"height": 16, "width": 16}},
        {"mm_tokens_per_image": 4},
        {"image_seq_length": 4},
    ),
    "gemma4": _GEMMA4,
    "gemma4_v9": _GEMMA4,
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
}


def save_processor(folder, name):
    model = MODELS[name]
    # As in the real vocabularies, the newlines round an image merge with those of the text.
    backend = json.loads(tiny_tokenizer().backend_tokenizer.to_str())
    for count in (2, 3):
        backend["model"]["vocab"]["Ċ" * count] = len(backend["model"]["vocab"])
        backend["model"]["merges"].append(["Ċ" * (count - 1), "Ċ"])
    backend["pre_tokenizer"]["use_regex"] = False
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(backend)),
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=(Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text(encoding="utf-8"),
        extra_special_tokens={key: token for key, token in model.tokens.items() if key},
    )
    tokenizer.add_tokens(model.tokens[""], special_tokens=True)
    tokenizer.save_pretrained(folder)
    config = {"model_type": model.model_type, "vision_config": {}} | model.config
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(model.settings))
    return folder


def combined_processor(folder, name):
    """Without its parts for video and audio, which need torchvision."""
    model = MODELS[name]
    family, prefix = model.image_processor.split(".")
    module = importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")
    images = getattr(module, f"{prefix}ImageProcessorPil").from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    kind = getattr(transformers, f"{model.processor}Processor")
    with patch.object(kind, "check_argument_for_proper_class"):
        return kind(
            image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **model.arguments
        )


def tokens_of(sample, side=0):
    return np.concatenate([sample.prompt, *(each.tokens for each in sample.completions[side : side + 1])])


def ids_of(sample, processor, side=0):
    return with_placeholders(tokens_of(sample, side), processor.placeholder_id).tolist()


def text(words):
    return {"type": "text", "text": words}


def image(source=None):
    return {"type": "image"} | ({"image": source} if source is not None else {})
