"""A small random copy of any causal LM, on which a few dozen tokens show all that the original computes.

The rules go by the names of the config's keys. A key that no rule knows keeps its value.
"""

import copy
import math
import re
from typing import TYPE_CHECKING, Any

from swift_megatron.errors import ModelError
from swift_megatron.models.shrunken_layers import keep_few_layers
from swift_megatron.utils.buckets import round_up

if TYPE_CHECKING:
    from torch import Tensor, nn

Keys = dict[str, Any]

VOCABULARY = 259  # Odd, so that TP pads it.
SPECIAL_IDS = 24  # Special tokens get ids below this.
MOST_PARAMETERS = 40_000_000

_HIDDEN = ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim")
_HEADS = (
    "num_attention_heads", "decoder_attention_heads", "num_decoder_attention_heads", "attention_heads", "n_head",
    "n_heads", "num_heads",
)  # fmt: skip
# Each is a count of heads, and a count of the groups that they form.
_GROUPED = (
    ("swa_num_attention_heads", "swa_num_key_value_heads"),
    ("linear_num_value_heads", "linear_num_key_heads"),
    ("mamba_n_heads", "mamba_n_groups"),
    ("mamba_num_heads", "n_groups"),
    ("n_mamba_heads", "mamba_ngroups"),
    ("num_heads", "n_groups"),
)
_MAMBA_HEADS = (
    ("mamba_n_heads", "mamba_d_head"),
    ("n_mamba_heads", "mamba_headdim"),
    ("mamba_num_heads", "mamba_head_dim"),
    ("num_heads", "head_dim"),
)
_KV_HEADS = re.compile(r"num_(global_)?key_value_heads|num_kv_heads|kv_n_heads|num_query_groups")
_HEAD_COUNT = re.compile(r"(?!index).*(_heads|n_head|heads_per_layer)|o_groups")
_HEAD_SIZE = re.compile(r"(?!mamba).*(head_dim|head_size)|d_head|dim_head|d_kv|kv_channels|rotary_dim")
_WIDTH = re.compile(
    r".*(hidden_size|intermediate_size|ffn_dim|_rank|lowrank|embed_dim|embedding_size|embedding_dim|latent_size).*"
    r"|d_model|n_embd|emb_dim|n_inner|d_inner|d_ff|dff|dim_ff|feed_forward_size|lru_width|mamba_d_ssm|.*input_size"
    r"|word_embed_proj_dim|prompt_mid_dim|mlp_dim|block_ff_dim|(adapter|projection|output_proj|vision_output)_\w*dims?"
)
_VOCABULARY = re.compile(r".*vocab_size.*|encoder_hash_byte_group_vocab")
_TOKEN = re.compile(r".*_token_(id|index)s?|(begin_)?suppress_tokens")
_EXPERTS = re.compile(r"(moe_)?num_(local_)?experts|n_routed_experts")
_AT_MOST = {
    r"num_experts_per_tok(en)?|top_k_experts|moe_k|moe_top_?k|experts_per_token": 3,
    r"n_group|num_expert_group|indexer_compress_ratio|index_compression|index_topk_blocks|index_num_sink_tokens": 2,
    r"heads_per_ngram|split_ngram_parts|[HL]_cycles": 2,
    r"zero_expert_num|index_block_size|index_num_local_tokens|compressed_sparse_attention": 4,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|local_attention(_window_len)?": 7,
    r"(attention_|mamba_)?chunk_size|heavily_compressed_attention|index_topk|indexer_budget": 8,
    r"(ssm_)?state_size|mamba_d_state|block_multiple_of|ffn_round_up_to_multiple_of": 8,
    r"original_max_position_embeddings|floor_scale|log_scaling_n_floor|index_pool_size|rel_extent": 12,
    r"index(er)?_n_heads": 16,  # Fewer would often score several keys at zero, and ties are broken at will.
    r"base_channels|codebook_size": 32,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|position_embedding_size": 512,
}
# A small model's values must reach these bounds.
_BOUND = re.compile(r".*(soft_?cap|swiglu_limit|clip_qkv).*")
_NOISE = re.compile(r".*(dropout|pdrop|layerdrop|jitter|drop_path).*")


class CannotShrink(ModelError):
    """The rules do not make a small model of this config."""


def shrunken_config(config: Any, *, multiple: int = 1, expert_multiple: int = 1, layers: int = 4) -> Any:
    """A config of the same class, in fp32 and without dropout.

    Args:
        multiple: Counts of heads and experts that it divides, as those that 2 divides, stay so.
        expert_multiple: The same, for experts alone.
        layers: The least number of layers, if the original has as many.
    """
    keys = copy.deepcopy(config.to_dict())
    keys.pop("quantization_config", None)
    multiples = math.lcm(2, multiple), math.lcm(multiple, expert_multiple)
    try:
        text = keys.get("text_config") or keys.get("global_config") or keys
        outer = _Shrinker(text, multiples, {}).same_widths
        return type(config).from_dict(_shrink(keys, multiples, layers, outer))
    except Exception as error:
        raise _cannot(config, error) from error


def without_dropout(config: Any) -> Any:
    """A copy of the config, of the same size."""
    config = copy.deepcopy(config)
    for name, value in list(vars(config).items()):
        if name in config.sub_configs and value is not None:
            setattr(config, name, without_dropout(value))
        elif isinstance(value, float) and _NOISE.fullmatch(name):
            setattr(config, name, 0.0)
    return config


def count_parameters(config: Any, *, towers: bool = False) -> int:
    """Counted without allocating any. Raises if there are too many for a small copy."""
    import torch

    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        count = sum(parameter.numel() for parameter in _build(config, towers).parameters())
    if count > MOST_PARAMETERS:
        raise _cannot(config, ValueError(f"it would still have {count:,} parameters"))
    return count


def random_model(config: Any, seed: int = 0, *, towers: bool = False) -> Any:
    """transformers' causal LM for a small config: eager, in fp32 and in eval mode. No tensor has its neutral value.

    With `towers`, a vision-language model is whole, as it is published, even where its causal LM is only its text.
    """
    import torch

    count_parameters(config, towers=towers)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        model = _build(config, towers)
        saved = {id(tensor): (name, tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
        for name, tensor in saved.values():
            _randomise(name, tensor, model)
    return model.eval()


def _build(config: Any, towers: bool) -> Any:
    import torch
    from transformers.models.auto import modeling_auto as auto

    wrapper = (
        config.model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and "text_config" in config.sub_configs
    )
    whole = wrapper and (towers or config.model_type not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    kind: Any = auto.AutoModelForImageTextToText if whole else auto.AutoModelForCausalLM
    try:
        return kind.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            # The other implementations of attention leave out options, such as a soft cap.
            attn_implementation="eager",
            experts_implementation="eager",
            # A config's class comes from the model's own code only if the user trusts that code.
            trust_remote_code=type(config).__module__.startswith("transformers_modules"),
        )
    except Exception as error:  # A model's code raises whatever it likes.
        raise _cannot(config, error) from error


def _cannot(config: Any, error: Exception) -> CannotShrink:
    cause = " ".join(str(error).split())[:300] or type(error).__name__
    return CannotShrink(f"no small copy of this {config.model_type} model can be built: {cause}")


def _randomise(name: str, tensor: "Tensor", model: "nn.Module") -> None:
    import torch

    if name.endswith("tid2eid"):
        # A table that routes each token id to experts.
        experts = model.config.get_text_config().n_routed_experts  # type: ignore[union-attr, operator]
        tensor.copy_(torch.rand(len(tensor), experts).argsort(1)[:, : tensor.shape[1]])
    elif not tensor.is_floating_point() or not tensor.numel() or not tensor.isfinite().all():
        return
    elif not isinstance(tensor, torch.nn.Parameter) and tensor.min() < tensor.max():
        return  # A computed table, such as a causal decay.
    elif name.endswith(("A_log", "dt_bias", "dt_proj.bias", "time_decay", "recurrent_param")):
        tensor.uniform_(-2.5, -0.5)  # A slow decay, so that state which leaks between sequences shows.
    elif name.endswith("sinks"):
        tensor.normal_()
    elif tensor.squeeze().dim() < 2 or name.endswith("bias") or "norm" in name.rsplit(".", 2)[-2:][0]:
        # A scale stays positive, and so does a variance.
        tensor.add_(torch.empty_like(tensor).uniform_(-0.3, 0.3) * tensor.abs().where(tensor != 0, 1.0).clamp(max=1))
    else:
        tensor.normal_(std=(tensor[0].numel() if tensor.dim() > 3 else tensor.shape[-1]) ** -0.5)


def _first(keys: Keys, names: tuple[str, ...]) -> Any:
    return next((keys[name] for name in names if keys.get(name)), None)


def _shrink(keys: Keys, multiples: tuple[int, int], layers: int, outer: dict[int, int]) -> Keys:
    """Shrink one model. Those inside it, such as its text model and its towers, go by their own sizes."""
    inner = {name: value for name, value in keys.items() if isinstance(value, dict) and _first(value, _HIDDEN)}
    inner.pop("ffn_config", None)
    own = keep_few_layers({name: value for name, value in keys.items() if name not in inner}, layers)
    small = _Shrinker(own, multiples, outer).shrunken()
    for name, value in inner.items():
        small[name] = _shrink(value, multiples, layers if name == "text_config" else 1, outer)
    return small


class _Shrinker:
    """Shrinks the sizes of one model, and keeps the equalities between them.

    Attributes:
        same_widths: What becomes of the widths that must stay equal to a hidden size.
    """

    def __init__(self, keys: Keys, multiples: tuple[int, int], outer: dict[int, int]) -> None:
        self.keys, (self.multiple, self.expert_multiple) = keys, multiples
        self.ids: dict[int, int] = {}
        self.hidden, self.heads = _first(keys, _HIDDEN) or 0, _first(keys, _HEADS) or 1
        if isinstance(self.heads, list):
            self.heads = self.heads[0]
        flat = keys | (keys.get("attn_config") or {})
        groups = next((value for name, value in flat.items() if _KV_HEADS.fullmatch(name) and value), self.heads)
        self.groups = groups if isinstance(groups, int) else groups[0]
        self.small_heads, self.small_groups = self._grouped(self.heads, self.groups)
        sizes = [value for name, value in keys.items() if _HEAD_SIZE.fullmatch(name) and isinstance(value, int)]
        head_size = self.hidden // self.heads
        whole = self.heads > 1 and self.hidden % self.heads == 0 and (head_size in sizes or not keys.get("head_dim"))
        self.head_divisor = self._head_divisor([size for size in sizes if size] + [head_size] * whole)
        self.small_hidden = self.small_heads * head_size // self.head_divisor
        if not whole:
            self.small_hidden = round_up(48, math.lcm(self.small_heads, 8))
        self.same_widths = outer | {self.hidden: self.small_hidden}

    def shrunken(self) -> Keys:
        keys, small = self.keys, self._apply(self.keys)
        for heads, groups in _GROUPED:
            if keys.get(heads) and keys.get(groups):
                small[heads], small[groups] = self._grouped(keys[heads], keys[groups])
        expand = keys.get("mamba_expand") or keys.get("expand")
        for heads, size in _MAMBA_HEADS:
            if expand and keys.get(heads) and keys.get(size):
                small[size] = (small.get("mamba_d_ssm") or int(expand * self.small_hidden)) // small[heads]
        for groups in ("n_group", "num_expert_group"):
            if keys.get(groups) and keys.get("topk_group"):
                small["topk_group"] = small[groups] if keys["topk_group"] >= keys[groups] else 1
        if keys.get("index_num_heads"):
            small["index_num_heads"] = min(keys["index_num_heads"], self.small_heads // self.small_groups)
        if keys.get("compress_rates"):
            small["index_topk"] = 2  # It counts compressed keys.
        if keys.get("axial_pos_embds_dim"):
            small["axial_pos_embds_dim"] = [8, self.small_hidden - 8]
        return small | {"dtype": "float32"}

    def _apply(self, keys: Keys) -> Keys:
        return {name: self._value(str(name), value) for name, value in keys.items()}

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return self._apply(value)
        if name in ("short_factor", "long_factor") and value:
            return value[:: self.head_divisor]
        if name in ("mrope_section", "xdrope_section") and value:
            sections = [section // self.head_divisor for section in value]
            return [sum(value) // self.head_divisor - sum(sections[1:]), *sections[1:]]
        if isinstance(value, list | tuple):
            return type(value)(self._value(name, each) for each in value)
        if isinstance(value, float) and _NOISE.fullmatch(name):
            return 0.0
        if isinstance(value, float) and _BOUND.fullmatch(name):
            return min(value, 2.0)
        return self._size(name, value) if type(value) is int and value > 0 else value

    def _size(self, name: str, value: int) -> int:
        if _TOKEN.fullmatch(name):
            return value if value < 8 else self.ids.setdefault(value, 8 + len(self.ids) % (SPECIAL_IDS - 8))
        if _VOCABULARY.fullmatch(name):
            # A vocabulary that is a part of the model's stays a part.
            return min(value, VOCABULARY - 3 * (value < (self.keys.get("vocab_size") or 0)))
        if _KV_HEADS.fullmatch(name):
            if value == self.heads:
                return self.small_heads
            return self.small_groups if value >= self.groups else math.gcd(value, self.small_groups)
        if _HEAD_COUNT.fullmatch(name):
            if value == self.heads:
                return self.small_heads
            if "attention" in name and self.groups < self.heads:
                return min(value, self.small_heads + self.small_groups)
            return self._grouped(value, value)[0]
        if _HEAD_SIZE.fullmatch(name):
            return value // self.head_divisor
        if _EXPERTS.fullmatch(name):
            return min(value, math.lcm(8, math.gcd(value, self.expert_multiple)))
        for pattern, most in _AT_MOST.items():
            if re.fullmatch(pattern, name):
                return min(value, most)
        return self._width(value) if _WIDTH.fullmatch(name) else value

    def _width(self, width: int) -> int:
        if width in self.same_widths:
            return self.same_widths[width]
        scaled = min(width * self.small_hidden // (self.hidden or 1), 2 * self.small_hidden)
        return min(width, round_up(max(scaled, 16), math.lcm(8, self.multiple)))

    def _grouped(self, heads: int, groups: int) -> tuple[int, int]:
        """Heads outnumber their groups if they did. An odd count stays odd."""

        def few(count: int, most: int) -> int:
            return math.gcd(count, most) if count % 2 == 0 else min(count, math.lcm(3, math.gcd(count, most)))

        if groups >= heads:
            return (few(heads, math.lcm(4, self.multiple)),) * 2
        small_groups = few(groups, self.multiple)
        small_heads = math.lcm(small_groups, math.gcd(heads, math.lcm(4, self.multiple)))
        return small_heads * (2 if small_heads == small_groups else 1), small_groups

    def _head_divisor(self, sizes: list[int]) -> int:
        """One for all sizes of heads and their parts, so that their sums still hold. Rotated parts stay even."""
        rope = self.keys.get("rope_parameters") or {}
        ropes = [self.keys, rope, *(each for each in rope.values() if isinstance(each, dict))]
        shares = {each.get("partial_rotary_factor") or 1 for each in ropes}
        rotated = [int(size * share) for size in sizes for share in shares if int(size * share) % 2 == 0]
        for divisor in range(min([*sizes, self.keys.get("head_dim") or 256]) // 8, 1, -1):
            wide = self.keys.get("head_dim") or max(sizes, default=0)
            even = all(size % (2 * divisor) == 0 and size >= 4 * divisor for size in sizes + rotated)
            if even and (wide >= 16 * divisor or "qk_rope_head_dim" in self.keys):
                return divisor
        return 1
