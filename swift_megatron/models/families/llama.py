"""Llama, and the few ways in which its close relatives differ from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from swift_megatron.models.blocks.attention import Attention
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.mlp import MLP
from swift_megatron.models.blocks.moe import MoE
from swift_megatron.models.blocks.norm import Norm
from swift_megatron.models.spec import ModelSpec, UnsupportedOption, refuse_options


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

    def describe(self, config: Any) -> ModelSpec:
        refuse_options(config, "attention_bias", "mlp_bias", "router_jitter_noise")
        if config.hidden_act not in ("silu", "swish"):
            raise UnsupportedOption("hidden_act", config.hidden_act)
        layers = [
            Layer(
                name=f"model.layers.{index}",
                input_layernorm=_norm(config, "input_layernorm"),
                self_attention=self._attention(config, index),
                pre_mlp_layernorm=_norm(config, "post_attention_layernorm"),
                mlp=self._mlp(config, index),
            )
            for index in range(config.num_hidden_layers)
        ]
        return ModelSpec.of(config, layers, _norm(config, "model.norm"))

    def _attention(self, config: Any, index: int) -> Attention:
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kinds = getattr(config, "layer_types", None)
        slides = self.sliding_window and (not kinds or kinds[index] == "sliding_attention")
        return Attention(
            hidden_size=config.hidden_size,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=config.num_key_value_heads or config.num_attention_heads,
            head_dim=head_dim,
            window=(config.sliding_window or None) if slides else None,
            qkv_bias=self.qkv_bias(config),
            qk_norms=(_norm(config, "q_norm", head_dim), _norm(config, "k_norm", head_dim)) if self.qk_norm else (),
        )

    def _mlp(self, config: Any, index: int) -> MLP | MoE:
        count = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
        dense, every = getattr(config, "mlp_only_layers", None) or (), getattr(config, "decoder_sparse_step", 1)
        if not count or index in dense or (index + 1) % every:
            return MLP(hidden_size=config.hidden_size, ffn_hidden_size=config.intermediate_size)
        normalise = getattr(config, "norm_topk_prob", True)
        if config.num_experts_per_tok == 1 and normalise:
            # One expert of weight 1 gives the router no gradient, and Megatron refuses it.
            raise UnsupportedOption("num_experts_per_tok", 1)
        return MoE(
            name=self.moe_block,
            hidden_size=config.hidden_size,
            num_experts=count,
            top_k=config.num_experts_per_tok,
            ffn_hidden_size=getattr(config, "moe_intermediate_size", config.intermediate_size),
            shared_ffn_hidden_size=getattr(config, "shared_expert_intermediate_size", 0),
            normalise_top_k=normalise,
            projections=self.expert_projections,
        )


def _norm(config: Any, name: str, size: int | None = None) -> Norm:
    return Norm(name=name, size=size or config.hidden_size, eps=config.rms_norm_eps)


describe = ModelFamily().describe
