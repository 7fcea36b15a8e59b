"""How each Hugging Face model family differs from Llama."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelFamily:
    """A decoder with RMS norms, rotary attention and SwiGLU, under Llama's tensor names.

    Attributes:
        qkv_bias: Whether query, key and value have a bias, given the Hugging Face config.
        qk_norm: Whether queries and keys pass an RMS norm for each head.
        sliding_window: Whether the config's key of that name, and its `layer_types`, apply.
        moe_block: The name of a layer's mixture of experts.
        expert_projections: The names of an expert's gate, up and down projections.
    """

    qkv_bias: Callable[[Any], bool] = lambda config: False
    qk_norm: bool = False
    sliding_window: bool = False
    moe_block: str = "mlp"
    expert_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


FAMILIES: dict[str, ModelFamily] = {
    "llama": ModelFamily(),
    "mistral": ModelFamily(sliding_window=True),
    "mixtral": ModelFamily(sliding_window=True, moe_block="block_sparse_moe", expert_projections=("w1", "w3", "w2")),
    "qwen2": ModelFamily(sliding_window=True, qkv_bias=lambda config: True),
    "qwen2_moe": ModelFamily(sliding_window=True, qkv_bias=lambda config: config.qkv_bias),
    "qwen3": ModelFamily(sliding_window=True, qk_norm=True),
    "qwen3_moe": ModelFamily(sliding_window=True, qk_norm=True),
}


def register_model_family(model_type: str, family: ModelFamily) -> None:
    """Load models whose `config.json` has this `model_type`."""
    FAMILIES[model_type] = family
