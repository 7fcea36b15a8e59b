"""A model as its family describes it. Nothing here imports torch or loads weights."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from swift_megatron.errors import ConfigError
from swift_megatron.models.blocks.attention import Attention
from swift_megatron.models.blocks.base import Block, Divided, WeightMap
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.blocks.moe import MoE
from swift_megatron.models.blocks.mtp import EMBEDDED, MultiTokenPrediction
from swift_megatron.models.blocks.per_layer_inputs import PerLayerEmbedding
from swift_megatron.models.options import UnsupportedOption, rope_settings
from swift_megatron.models.vision.deepstack import deepstack_names
from swift_megatron.models.vision.spec import Part, VisionSpec
from swift_megatron.parallel.layout import Layout, divisors, listed
from swift_megatron.utils.buckets import round_up

EMBEDDING, HEAD, SCORE = "model.embed_tokens.weight", "lm_head.weight", "score.weight"
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")


@dataclass(frozen=True)
class ModelSpec:
    """An embedding, layers, a last norm and a head.

    Attributes:
        dtype: The name of the dtype that the config declares.
        cut_layers: The last layers, if `megatron verify` leaves them out. They still decide which flags apply.
        logit_scale: The factor on the logits. A scalar head has none.
        length_limit: The length above which the rope depends on a sequence's length, if it ever does.
        hosting: How transformers' layers run it, if it has no family.
        mtp: Its multi-token-prediction layers, if its family publishes any.
        vision: Its tower and aligner, if the run may have images.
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
    logit_scale: float = 1.0
    num_labels: int = 1
    length_limit: int | None = None
    per_layer_embedding: PerLayerEmbedding | None = None
    hosting: Any = None
    mtp: MultiTokenPrediction | None = None
    vision: VisionSpec | None = None

    def __post_init__(self) -> None:
        if self.per_layer_embedding and self.vocab_size > self.per_layer_embedding.vocab_size:
            raise ConfigError(
                f"The model needs {self.vocab_size} token ids, but its per-layer embeddings have "
                f"{self.per_layer_embedding.vocab_size} and cannot grow. In place of --new_special_tokens, use "
                "tokens that the tokenizer already has."
            )

    @classmethod
    def of(
        cls,
        config: Any,
        layers: Sequence[Layer],
        final_norm: Block,
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_softcap: float | None = None,
        per_layer_embedding: PerLayerEmbedding | None = None,
        mtp: MultiTokenPrediction | None = None,
    ) -> "ModelSpec":
        """Read, or refuse, the keys that mean the same in every family."""
        _refuse_common_options(config, layers)
        limit = min(filter(None, (_length_limit(config, rope) for rope in rope_settings(config))), default=None)
        scalar = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        return cls(
            hf_config=config,
            layers=tuple(layers),
            final_norm=final_norm,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            max_positions=min(config.max_position_embeddings, limit or config.max_position_embeddings),
            embedding_scale=embedding_scale,
            logit_softcap=logit_softcap,
            attention_dropout=config.attention_dropout or 0.0,
            tied=bool(config.tie_word_embeddings) and not scalar,
            head="scalar" if scalar else "vocabulary",
            num_labels=config.num_labels if scalar else 1,
            dtype=str(config.dtype or "float32").removeprefix("torch."),
            logit_scale=logit_scale,
            length_limit=limit,
            per_layer_embedding=per_layer_embedding,
            mtp=mtp,
        )

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def trained_mtp(self) -> MultiTokenPrediction | None:
        """The multi-token-prediction layers, if this model holds them."""
        return self.mtp if self.mtp and self.mtp.depths else None

    @functools.cached_property
    def experts(self) -> MoE | None:
        """The first mixture of experts. The others have its names and its top-k."""
        return next((layer.mlp for layer in self.layers + self.cut_layers if isinstance(layer.mlp, MoE)), None)

    @functools.cached_property
    def layer_flops(self) -> tuple[int, dict[int | None, int]]:
        """Of all layers' forward matmuls: for each token and, by sliding window, for each pair of a query and a key."""
        per_token = self.per_layer_embedding.flops()[0] if self.per_layer_embedding else 0
        per_pair: dict[int | None, int] = defaultdict(int)
        for layer in self.layers:
            of_token, of_pair = layer.flops()
            per_token += of_token
            per_pair[getattr(layer.cache(), "window", None)] += of_pair
        if self.trained_mtp:
            of_token, of_pair = self.trained_mtp.flops()
            per_token += of_token
            per_pair[None] += of_pair
        return per_token, dict(per_pair)

    @functools.cached_property
    def _divided(self) -> list[Divided]:
        return list(dict.fromkeys(each for layer in self.layers + self.cut_layers for each in layer.divided()))

    def part_of(self, name: str) -> Part:
        """Of a Hugging Face tensor or module."""
        return self.vision.part_of(name) if self.vision else "llm"

    def padded_vocab(self, tp: int) -> int:
        return round_up(self.vocab_size, tp)

    def carried(self, layout: Layout, layers: int | None = None) -> dict[str, int]:
        """The widths of the tensors that travel beside the hidden states once this many layers, or all, have run."""
        # Under SP a rank's heads of all tokens are as many elements as all heads of its tokens.
        shards = 1 if layout.sequence_parallel else layout.tp
        widths = self.per_layer_embedding.carried() if self.per_layer_embedding else {}
        # These spare the last stage a copy of the embedding, with its gradients and optimizer state.
        widths |= {EMBEDDED: self.hidden_size} if self.trained_mtp else {}
        if self.vision:
            # The first chunk adds those of its own layers, which are usually all.
            later = range(self.num_layers)[layout.chunk_layers(self.num_layers)[0] : self.vision.family.deepstack]
            widths |= dict.fromkeys(deepstack_names(later), self.hidden_size)
        return widths | {name: width for layer in self.layers[:layers] for name, width in layer.carried(shards).items()}

    def caches(self, layers: Iterable[int]) -> dict[int, Any]:
        """What a sampler stores for these layers, under the index of the layer that makes it."""
        found = {}
        for index in layers:
            source = getattr(self.layers[index].self_attention, "kv_source", None)
            if spec := self.layers[index].cache():
                found[index if source is None else source] = spec
        return found

    def pipeline_width(self, layout: Layout) -> int:
        """Of the tensor that one chunk hands to the next."""
        return self.hidden_size + sum(self.carried(layout).values())

    def max_length(self, given: int | None, completion: int = 0, *, shared: bool = True) -> int:
        """The most tokens of a row, from `--max_length`, where a sampled `completion` may follow them."""
        tokens = given or (max(2, self.length_limit - completion) if self.length_limit else self.max_positions)
        also = f" with --max_completion_length {completion}" if completion else ""
        source = f"--max_length {tokens}{also} allows"
        self.check_length(tokens + completion, source, sampled=bool(completion), shared=shared)
        return tokens

    def check_length(self, tokens: int, source: str, *, sampled: bool = False, shared: bool = True) -> None:
        """Refuse a sequence whose rope depends on a length that is not yet known, or not the same for its prompt.

        Args:
            source: What starts the message.
            shared: Whether sequences may share a prompt.
        """
        if self.length_limit and tokens > self.length_limit and (sampled or shared):
            raise self.length_error(tokens, source, sampled=sampled)

    def length_error(self, tokens: int, source: str, *, sampled: bool) -> ConfigError:
        cause = (
            "a sampler cannot know. Choose a fixed --rope_scaling"
            if sampled
            else ("differs for a shared prompt. Use --share_prompts false")
        )
        return ConfigError(
            f"{source} a sequence of {tokens} tokens, but above {self.length_limit} the model's rope depends on the "
            f"final length, which {cause}, or stay within {self.length_limit} tokens."
        )

    def first_weights(self) -> Iterator[WeightMap]:
        """Those before the first layer."""
        matrix = self.vocab_size, self.hidden_size
        yield WeightMap("embedding.word_embeddings.weight", {EMBEDDING: matrix}, "embedding", "vocabulary")
        if self.per_layer_embedding:
            yield from self.per_layer_embedding.weights_at("embedding.per_layer")
        yield from self.vision.weights if self.vision else ()

    def weights(self) -> Iterator[WeightMap]:
        """With the layers numbered as on one rank. A tied head is listed like any other."""
        yield from self.first_weights()
        for index, layer in enumerate(self.layers):
            yield from layer.weights_at(f"decoder.layers.{index}")
        yield from self.final_norm.weights_at("decoder.final_layernorm")
        yield from self.mtp.weights() if self.mtp else ()
        if self.head == "scalar":
            yield WeightMap("output_layer.weight", {SCORE: (self.num_labels, self.hidden_size)}, "head")
        else:
            yield WeightMap("output_layer.weight", {HEAD: (self.vocab_size, self.hidden_size)}, "head", "vocabulary")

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
        for _, count, name in self._divided:
            if name.endswith("attention heads"):
                layout.check_heads(count, name)
        if self.experts and layout.tp > 1 and not layout.sequence_parallel:
            raise ConfigError(
                f"--tensor_model_parallel_size {layout.tp} on a model with experts needs --sequence_parallel true."
            )
        if layout.fp8_rows > 1:
            self._check_fp8_rows(layout.tp, 32 if layout.fp8_rows == 32 else 16)

    def _check_fp8_rows(self, tp: int, multiple: int) -> None:
        """A delta net's projection has two rows for each head beside its wide ones, so it can miss FP8's blocks."""
        for each in self.weights():
            rows = sum(shape[0] for shape in each.shapes.values()) // tp if each.split == "rows" else 0
            if each.kind == "linear" and each.path.endswith(".weight") and rows % multiple:
                raise ConfigError(
                    f"--fp8_format needs a multiple of {multiple} rows in each linear layer, but a rank's {each.path} "
                    f"has {rows} with --tensor_model_parallel_size {tp}. Use a smaller size, or remove --fp8_format."
                )


def _refuse_common_options(config: Any, layers: Sequence[Layer]) -> None:
    for rope in rope_settings(config):
        if rope.get("rope_type", "default") not in ROPE_TYPES:
            raise UnsupportedOption("rope_type", rope["rope_type"])
    for attention in (layer.self_attention for layer in layers):
        if isinstance(attention, Attention) and attention.num_attention_heads % attention.num_query_groups:
            raise UnsupportedOption("num_key_value_heads", attention.num_query_groups)


def _length_limit(config: Any, rope: dict[str, Any]) -> int | None:
    if rope.get("rope_type") == "dynamic":
        return int(config.max_position_embeddings)
    if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
        return int(rope["original_max_position_embeddings"])
    return None
