"""Checkpoints in the forms in which they are published, and what a source makes of them without any rank."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from swift_megatron.models.files.conversions import Renamed
from swift_megatron.models.weights.mapping import tensor_shapes
from tests.support.tokenizer import tiny_tokenizer

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP = _TOWER | {"image_size": 16, "patch_size": 8}
_QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_QWEN3 = _QWEN | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}, "head_dim": 8}
# A wrapper -> the family of its text model, that config's other keys, and its tower's.
WRAPPERS = {
    "gemma3": ("gemma3_text", {}, _SIGLIP),
    "mistral3": ("ministral3", {}, _SIGLIP | {"model_type": "pixtral", "head_dim": 8}),
    "idefics3": ("llama", {}, _SIGLIP),
    "llava": ("qwen2", {}, _SIGLIP),
    "gemma4": (
        "gemma4_text",
        {"pad_token_id": 0},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "qwen3_5": ("qwen3_5_text", {}, _QWEN | {"num_position_embeddings": 4}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, _QWEN | {"num_position_embeddings": 4}),
    "qwen2_vl": ("qwen2", _MROPE | {"model_type": "qwen2_vl_text"}, {"depth": 1, "embed_dim": 16, "num_heads": 2}),
    "qwen2_5_vl": ("qwen2", _MROPE | {"model_type": "qwen2_5_vl_text"}, _QWEN),
    "qwen3_vl": ("qwen3", _MROPE | {"model_type": "qwen3_vl_text"}, _QWEN3),
    "qwen3_vl_moe": ("qwen3_moe", _MROPE | {"model_type": "qwen3_vl_moe_text"}, _QWEN3),
}


def save_wrapper(folder, model_type, tiny_model, text=None):
    family, changes, tower = WRAPPERS[model_type]
    text = json.loads((tiny_model(family) / "config.json").read_text()) | changes | (text or {})
    del text["architectures"]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=dict(tower))
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
            if name.endswith(("A_log", "dt_bias")):
                # A new delta net forgets at once. A head's output is then one product of a query and a key, and where
                # that is near 0 its norm magnifies rounding, until transformers in fp32 is 7e-5 from itself in float64.
                parameter.uniform_(-2.0, 0.0)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    return folder


def stored(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def republished(source, folder, tensors, **keys):
    """A copy of a model with other tensors, and other keys in its config.json."""
    shutil.copytree(source, folder)
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))
    return folder


def loaded(source):
    return {name: source.files.read(name) for name in tensor_shapes(source.architecture) if name in source.files.shapes}


def written_back(source, dtype=torch.float32):
    """What a save would hold if training changed nothing."""
    tensors, form = loaded(source), source.form
    conversions = [form.conversion(name) if form else Renamed(name, name) for name in tensors]
    written = dict(form.untrained_tensors(dtype)) if form else {}
    infos = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    for each in {id(each): each for each in conversions}.values():
        results = dict(each.write(tensors[name] for name in each.names))
        assert [(name, one.dtype, tuple(one.shape)) for name, one in results.items()] == each.describe(infos)
        written |= results
    return written
