import torch
from transformers import AutoConfig

from tests.support.models import text_sizes
from tests.vision.families.gemma3 import save_processor, text_options

TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
    "video_token": "<|video|>",
}


def save_with(folder, text, tower, audio=None):
    """An image has up to 70 tokens, the fewest that the processor allows, and the window 7."""
    shared = {"patch_size": 2, "pooling_kernel_size": 2}
    processor = {"processor_class": "Gemma4Processor", "image_seq_length": 70}
    images = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70} | shared
    tokenizer = save_processor(folder, TOKENS, TOKENS["image_token"], processor, images)
    sizes = text_sizes(tokenizer)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in TOKENS.items()}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    layers = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "position_embedding_size": 64}
    return AutoConfig.for_model(
        "gemma4",
        text_config=sizes | text | {"vocab_size_per_layer_input": sizes["vocab_size"]},
        vision_config=shared | heads | layers | tower,
        audio_config=audio,
        **ids,
    )


def save(folder, **options):
    """As the small published models are: causal, with per-layer inputs, shared keys, clipping and an audio tower."""
    audio = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
    audio |= {"subsampling_conv_channels": [4, 4]}
    text = text_options("gemma4_text") | {"num_hidden_layers": 6, "num_kv_shared_layers": 4}
    text["layer_types"] = ["sliding_attention", "full_attention"] * 3
    return save_with(folder, text | options, {"use_clipped_linears": True}, audio)


def adjust(model):
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):
            # Gemma 4 leaves the scores' scale to this norm. Without any, the softmax magnifies fp32's rounding.
            parameter.mul_(len(parameter) ** -0.5)
    # As the buffers start, they would change nothing.
    means = {"min": -1.5, "max": 1.5, "bias": 0.0, "scale": 1.0, "scalar": 1.0}
    stored = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in stored:
            buffer.copy_(means[name.rpartition("_")[2]] + 0.1 * torch.randn_like(buffer))


def extra_inputs(config, ids):
    return {"mm_token_type_ids": (ids == config.image_token_id).long()}
