"""Every module of an architecture that holds a weight, under both its names. Nothing here imports Megatron."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from swift_megatron.errors import ModelError
from swift_megatron.models.architecture import Architecture

Split = Literal["whole", "rows", "columns", "vocabulary", "groups"]
Kind = Literal["embedding", "head", "norm", "linear", "router", "expert", "gate"]
Shape = tuple[int, ...]

EMBEDDING, HEAD, SCORE = "model.embed_tokens.weight", "lm_head.weight", "score.weight"

_LAYER = "model.layers.{layer}."
_ATTENTION, _MLP, _MOE = _LAYER + "self_attn.", _LAYER + "mlp.", _LAYER + "{moe}."
_EXPERT, _SHARED = _MOE + "experts.{expert}.", _MOE + "shared_expert."

# Megatron module, with the prefix of a layer and the index of an expert left out -> Hugging Face modules.
TABLE: dict[str, tuple[Kind, Split, tuple[str, ...]]] = {
    "embedding.word_embeddings": ("embedding", "vocabulary", ("model.embed_tokens",)),
    "output_layer": ("head", "vocabulary", ("{head}",)),
    "decoder.final_layernorm": ("norm", "whole", ("model.norm",)),
    "input_layernorm": ("norm", "whole", (_LAYER + "input_layernorm",)),
    "pre_mlp_layernorm": ("norm", "whole", (_LAYER + "post_attention_layernorm",)),
    "self_attention.linear_qkv": ("linear", "groups", tuple(f"{_ATTENTION}{each}_proj" for each in "qkv")),
    "self_attention.linear_proj": ("linear", "columns", (_ATTENTION + "o_proj",)),
    "self_attention.q_layernorm": ("norm", "whole", (_ATTENTION + "q_norm",)),
    "self_attention.k_layernorm": ("norm", "whole", (_ATTENTION + "k_norm",)),
    "mlp.linear_fc1": ("linear", "rows", (_MLP + "gate_proj", _MLP + "up_proj")),
    "mlp.linear_fc2": ("linear", "columns", (_MLP + "down_proj",)),
    "mlp.router": ("router", "whole", (_MOE + "gate",)),
    "mlp.experts.linear_fc1": ("expert", "rows", (_EXPERT + "{gate}", _EXPERT + "{up}")),
    "mlp.experts.linear_fc2": ("expert", "columns", (_EXPERT + "{down}",)),
    "mlp.shared_experts": ("gate", "whole", (_MOE + "shared_expert_gate",)),
    "mlp.shared_experts.linear_fc1": ("linear", "rows", (_SHARED + "gate_proj", _SHARED + "up_proj")),
    "mlp.shared_experts.linear_fc2": ("linear", "columns", (_SHARED + "down_proj",)),
}
# A module's layer, its key in the table, and an expert's index and linear layer.
MODULE_PATH = re.compile(r"(?:decoder\.layers\.(\d+)\.)?(.*?)(?:\.local_experts\.(\d+)(\.linear_fc\d))?")


@dataclass(frozen=True)
class Module:
    """A Hugging Face module.

    Attributes:
        fused_into: The Megatron module that holds it, with layers and experts numbered as on one rank. An expert
            has the name that Megatron gives it, though a rank stacks all of its experts.
        tensors: The name and shape of its weight, then of any bias.
    """

    name: str
    fused_into: str
    kind: Kind
    tensors: Mapping[str, Shape]


def hf_names(architecture: Architecture, key: str, layer: int | None = None, expert: int | None = None) -> list[str]:
    """The Hugging Face modules in the Megatron module that `TABLE` lists as `key`."""
    family = architecture.family
    fields = dict(zip(("gate", "up", "down"), family.expert_projections, strict=True))
    fields |= {"moe": family.moe_block, "head": "score" if architecture.head == "scalar" else "lm_head"}
    return [template.format(layer=layer, expert=expert, **fields) for template in TABLE[key][2]]


def modules(architecture: Architecture) -> Iterator[Module]:
    """A tied head is listed like any other."""
    vocabulary, hidden = architecture.vocab_size, architecture.hidden_size
    yield from _modules(architecture, "embedding.word_embeddings", [(vocabulary, hidden)])
    for layer in range(architecture.num_layers):
        for key, shapes in _layer_shapes(architecture, layer).items():
            experts = architecture.experts if TABLE[key][0] == "expert" else None
            for expert in range(experts.count) if experts else [None]:
                yield from _modules(architecture, key, shapes, layer, expert)
    yield from _modules(architecture, "decoder.final_layernorm", [(hidden,)])
    yield from _modules(architecture, "output_layer", [(1 if architecture.head == "scalar" else vocabulary, hidden)])


def check_tensors(folder: Path, stored: Mapping[str, Shape], wanted: Mapping[str, Shape], remedy: str) -> None:
    for name in sorted(wanted.keys() | stored.keys()):
        if name not in stored:
            raise ModelError(f"{folder} lacks the tensor {name}. {remedy}")
        if name not in wanted:
            raise ModelError(f"{folder} holds the tensor {name}, which this model has no place for. {remedy}")
        if stored[name] != wanted[name]:
            raise ModelError(f"{folder}: {name} has shape {stored[name]}, not {wanted[name]}. {remedy}")


def _modules(
    architecture: Architecture, key: str, shapes: list[Shape], layer: int | None = None, expert: int | None = None
) -> Iterator[Module]:
    path = key if layer is None else f"decoder.layers.{layer}.{key}"
    if expert is not None:
        path = path.replace(".experts.", f".experts.local_experts.{expert}.")
    for name, shape in zip(hf_names(architecture, key, layer, expert), shapes, strict=True):
        bias = {f"{name}.bias": shape[:1]} if architecture.qkv_bias and key.endswith("linear_qkv") else {}
        yield Module(name, path, TABLE[key][0], {f"{name}.weight": shape} | bias)


def _layer_shapes(architecture: Architecture, layer: int) -> dict[str, list[Shape]]:
    hidden, head_dim, experts = architecture.hidden_size, architecture.head_dim, architecture.experts
    queries, keys = architecture.num_attention_heads * head_dim, architecture.num_query_groups * head_dim
    shapes: dict[str, list[Shape]] = {
        "input_layernorm": [(hidden,)],
        "self_attention.linear_qkv": [(queries, hidden), (keys, hidden), (keys, hidden)],
        "self_attention.linear_proj": [(hidden, queries)],
        "pre_mlp_layernorm": [(hidden,)],
    }
    if architecture.family.qk_norm:
        shapes |= {"self_attention.q_layernorm": [(head_dim,)], "self_attention.k_layernorm": [(head_dim,)]}
    widths = {"mlp": architecture.ffn_hidden_size}
    if experts and architecture.is_sparse(layer):
        shapes["mlp.router"], widths = [(experts.count, hidden)], {"mlp.experts": experts.width}
        if experts.shared_width:
            shapes["mlp.shared_experts"], widths["mlp.shared_experts"] = [(1, hidden)], experts.shared_width
    for block, width in widths.items():
        shapes |= {f"{block}.linear_fc1": [(width, hidden)] * 2, f"{block}.linear_fc2": [(hidden, width)]}
    return shapes
