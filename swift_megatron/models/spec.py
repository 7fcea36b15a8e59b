"""A model as its family describes it. Nothing here imports torch or loads weights."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from swift_megatron.errors import ConfigError
from swift_megatron.models.blocks.base import Block, Divided, WeightMap
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.moe import MoE
from swift_megatron.parallel.layout import Layout, divisors, listed
from swift_megatron.utils.buckets import round_up

EMBEDDING, HEAD, SCORE = "model.embed_tokens.weight", "lm_head.weight", "score.weight"
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class UnsupportedOption(Exception):
    """Its arguments are a key of the config, and the value that we cannot obey."""


def refuse_options(config: Any, *keys: str) -> None:
    """Raise if the config turns any of them on."""
    for key in keys:
        if value := getattr(config, key, None):
            raise UnsupportedOption(key, value)


@dataclass(frozen=True)
class ModelSpec:
    """An embedding, layers, a last norm and a head.

    Attributes:
        dtype: The name of the dtype that the config declares.
        cut_layers: The last layers, if `megatron verify` leaves them out. They still decide which flags apply.
    """

    hf_config: Any = field(repr=False)
    layers: tuple[Layer, ...]
    final_norm: Block
    hidden_size: int
    vocab_size: int
    max_positions: int
    embedding_scale: float
    logit_softcap: float | None
    attention_dropout: float
    tied: bool
    head: Literal["vocabulary", "scalar"]
    dtype: str
    cut_layers: tuple[Layer, ...] = ()

    @classmethod
    def of(
        cls,
        config: Any,
        layers: list[Layer],
        final_norm: Block,
        *,
        embedding_scale: float = 1.0,
        logit_softcap: float | None = None,
    ) -> "ModelSpec":
        """Read, or refuse, the keys that mean the same in every family."""
        _refuse_common_options(config)
        scalar = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        if scalar and config.num_labels != 1:
            raise UnsupportedOption("num_labels", config.num_labels)
        return cls(
            hf_config=config,
            layers=tuple(layers),
            final_norm=final_norm,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            max_positions=config.max_position_embeddings,
            embedding_scale=embedding_scale,
            logit_softcap=logit_softcap,
            attention_dropout=config.attention_dropout or 0.0,
            tied=bool(config.tie_word_embeddings) and not scalar,
            head="scalar" if scalar else "vocabulary",
            dtype=str(config.dtype or "float32").removeprefix("torch."),
        )

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @functools.cached_property
    def experts(self) -> MoE | None:
        """The first mixture of experts. The others have its names and its top-k."""
        return next((layer.mlp for layer in self.layers + self.cut_layers if isinstance(layer.mlp, MoE)), None)

    @functools.cached_property
    def layer_flops(self) -> tuple[int, int]:
        """Of all layers' forward matmuls: for each token, and for each pair of a query and a key."""
        per_token, per_pair = zip(*(layer.flops() for layer in self.layers), strict=True)
        return sum(per_token), sum(per_pair)

    @functools.cached_property
    def _divided(self) -> list[Divided]:
        return list(dict.fromkeys(each for layer in self.layers + self.cut_layers for each in layer.divided()))

    def padded_vocab(self, tp: int) -> int:
        return round_up(self.vocab_size, tp)

    def weights(self) -> Iterator[WeightMap]:
        """With the layers numbered as on one rank. A tied head is listed like any other."""
        matrix = self.vocab_size, self.hidden_size
        yield WeightMap("embedding.word_embeddings.weight", {EMBEDDING: matrix}, "embedding", "vocabulary")
        for index, layer in enumerate(self.layers):
            yield from layer.weights_at(f"decoder.layers.{index}")
        yield from self.final_norm.weights_at("decoder.final_layernorm")
        if self.head == "scalar":
            yield WeightMap("output_layer.weight", {SCORE: (1, self.hidden_size)}, "head")
        else:
            yield WeightMap("output_layer.weight", {HEAD: matrix}, "head", "vocabulary")

    def check_layout(self, layout: Layout) -> None:
        """Refuse a layout that does not divide this model, naming sizes that would."""
        layout.chunk_layers(self.num_layers)
        sizes = {"expert_model_parallel_size": layout.ep, "expert_tensor_parallel_size": layout.etp}
        for flag, size in sizes.items():
            if size > 1 and not self.experts:
                raise ConfigError(f"--{flag} above 1 needs a --model with experts, and this one has none. Use 1.")
        for flag, size in (sizes | {"tensor_model_parallel_size": layout.tp}).items():
            counts = [(count, name) for by, count, name in self._divided if by == flag]
            if uneven := " and ".join(f"{count} {name}" for count, name in counts if count % size):
                fitting = listed(divisors(math.gcd(*(count for count, _ in counts))))
                raise ConfigError(f"--{flag} {size} does not divide the model's {uneven}. Use {fitting}.")
        if self.experts and layout.tp > 1 and not layout.sequence_parallel:
            raise ConfigError(
                f"--tensor_model_parallel_size {layout.tp} on a model with experts needs --sequence_parallel true."
            )


def _refuse_common_options(config: Any) -> None:
    refuse_options(config, "quantization_config")
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - {"full_attention", "sliding_attention"}:
        raise UnsupportedOption("layer_types", sorted(kinds))
    for rope in [config.rope_parameters.get(kind, config.rope_parameters) for kind in kinds or [""]]:
        if rope.get("rope_type", "default") not in ROPE_TYPES:
            raise UnsupportedOption("rope_type", rope["rope_type"])
        if rope.get("partial_rotary_factor", 1) != 1:
            raise UnsupportedOption("partial_rotary_factor", rope["partial_rotary_factor"])
    if config.num_attention_heads % (config.num_key_value_heads or 1):
        raise UnsupportedOption("num_key_value_heads", config.num_key_value_heads)
