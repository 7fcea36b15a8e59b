"""A model's shape, read from its Hugging Face config. Nothing here imports Megatron or loads weights."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.families import FAMILIES, ModelFamily
from swift_megatron.parallel.layout import Layout, divisors, listed

Head = Literal["vocabulary", "scalar"]
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    shared_width: int
    normalise_top_k: bool
    layers: tuple[bool, ...]


@dataclass(frozen=True)
class Architecture:
    """The sizes and options that decide a model's tensors and arithmetic.

    Attributes:
        windows: Each layer's sliding window, or None for full attention.
        dtype: The name of the dtype that the config declares.
    """

    hf_config: Any = field(repr=False)
    family: ModelFamily
    num_layers: int
    hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    head_dim: int
    ffn_hidden_size: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    attention_dropout: float
    windows: tuple[int | None, ...]
    qkv_bias: bool
    tied: bool
    head: Head
    dtype: str
    experts: Experts | None

    @classmethod
    def read(cls, folder: Path, flag: str, *, trust_remote_code: bool = False) -> "Architecture":
        from huggingface_hub.errors import StrictDataclassError
        from transformers import AutoConfig

        path = folder / "config.json"
        if not path.exists():
            raise ModelError(f"{flag} {folder} has no config.json. Give a model in Hugging Face format.")
        try:
            model_type = dict(json.loads(path.read_bytes())).get("model_type")
            if model_type not in FAMILIES:
                raise ModelError(f"{path}: model_type {model_type!r} is not supported. Use {', '.join(FAMILIES)}.")
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (ValueError, TypeError, KeyError, OSError, StrictDataclassError) as error:
            cause = " ".join(str(error).split())
            raise ModelError(f"{path} cannot be read: {cause}. Restore it from the model's source.") from None
        for key, value in _unsupported(config).items():
            raise ModelError(f"{path} asks for {key} = {value!r}, which is not supported. Use a model without it.")
        return cls.of(config)

    @classmethod
    def of(cls, config: Any) -> "Architecture":
        family = FAMILIES[config.model_type]
        window = (config.sliding_window or None) if family.sliding_window else None
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        scalar = _has_scalar_head(config)
        return cls(
            hf_config=config,
            family=family,
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=config.num_key_value_heads or config.num_attention_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            ffn_hidden_size=config.intermediate_size,
            vocab_size=config.vocab_size,
            max_positions=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            attention_dropout=config.attention_dropout,
            windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
            qkv_bias=family.qkv_bias(config),
            tied=bool(config.tie_word_embeddings) and not scalar,
            head="scalar" if scalar else "vocabulary",
            dtype=str(config.dtype or "float32").removeprefix("torch."),
            experts=_experts(config),
        )

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and self.experts.layers[layer]

    def padded_vocab(self, tp: int) -> int:
        return -(-self.vocab_size // tp) * tp

    def check_layout(self, layout: Layout) -> None:
        """Refuse a layout that does not divide this model, naming sizes that would."""
        layout.chunk_layers(self.num_layers)
        split = {"attention heads": self.num_attention_heads, "key-value groups": self.num_query_groups}
        if not all(map(self.is_sparse, range(self.num_layers))):
            split["MLP channels"] = self.ffn_hidden_size
        if self.experts is None:
            if layout.ep * layout.etp > 1:
                flag = "expert_model_parallel_size" if layout.ep > 1 else "expert_tensor_parallel_size"
                raise ConfigError(f"--{flag} above 1 needs a --model with experts, and this one has none. Use 1.")
        else:
            if self.experts.shared_width:
                split["shared expert channels"] = self.experts.shared_width
            _check_divides("expert_model_parallel_size", layout.ep, {"experts": self.experts.count})
            _check_divides("expert_tensor_parallel_size", layout.etp, {"expert channels": self.experts.width})
            if layout.tp > 1 and not layout.sequence_parallel:
                raise ConfigError(
                    f"--tensor_model_parallel_size {layout.tp} on a model with experts needs --sequence_parallel true."
                )
        _check_divides("tensor_model_parallel_size", layout.tp, split)


def _check_divides(flag: str, size: int, counts: dict[str, int]) -> None:
    common = math.gcd(*counts.values())
    if common % size:
        uneven = " and ".join(f"{count} {name}" for name, count in counts.items() if count % size)
        raise ConfigError(f"--{flag} {size} does not divide the model's {uneven}. Use {listed(divisors(common))}.")


def _experts(config: Any) -> Experts | None:
    count = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
    if not count:
        return None
    dense, every = getattr(config, "mlp_only_layers", None) or (), getattr(config, "decoder_sparse_step", 1)
    return Experts(
        count=count,
        top_k=config.num_experts_per_tok,
        width=getattr(config, "moe_intermediate_size", config.intermediate_size),
        shared_width=getattr(config, "shared_expert_intermediate_size", 0),
        normalise_top_k=getattr(config, "norm_topk_prob", True),
        layers=tuple(layer not in dense and (layer + 1) % every == 0 for layer in range(config.num_hidden_layers)),
    )


def _unsupported(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    asked = {
        key: value
        for key in ("attention_bias", "mlp_bias", "quantization_config", "router_jitter_noise")
        if (value := getattr(config, key, None))
    }
    if config.hidden_act not in ("silu", "swish"):
        asked["hidden_act"] = config.hidden_act
    if rope.get("rope_type", "default") not in ROPE_TYPES:
        asked["rope_type"] = rope["rope_type"]
    if rope.get("partial_rotary_factor", 1) != 1:
        asked["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if config.num_attention_heads % (config.num_key_value_heads or 1):
        asked["num_key_value_heads"] = config.num_key_value_heads
    kinds = set(getattr(config, "layer_types", None) or ())
    # transformers also reads a Mistral config that lists its layers' types as another family.
    if kinds - {"full_attention", "sliding_attention"} or config.model_type not in FAMILIES:
        asked["layer_types"] = sorted(kinds)
    if _has_scalar_head(config) and config.num_labels != 1:
        asked["num_labels"] = config.num_labels
    if (experts := _experts(config)) and experts.top_k == 1 and experts.normalise_top_k:
        # One expert of weight 1 gives the router no gradient, and Megatron refuses it.
        asked["num_experts_per_tok"] = 1
    return asked


def _has_scalar_head(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
