"""Lists a transformers model's tensors as a spec, split as its own tensor-parallel plan says."""

import fnmatch
from typing import Any

from torch import nn

from swift_megatron.models.blocks.base import TP, Kind, Split, WeightMap
from swift_megatron.models.blocks.cache import KVSpec
from swift_megatron.models.hosted.meta_model import MetaModel, pattern
from swift_megatron.models.hosted.spec import HostedBlock, HostedSpec, Hosting

# For models whose positions have no limit.
_UNLIMITED_POSITIONS = 1 << 17
_SPLITS: dict[str | None, Split] = {"colwise": "rows", "rowwise": "columns"}


def planned_style(meta: MetaModel, module: str) -> str | None:
    plan = getattr(meta.text_config, "base_model_tp_plan", None) or {}
    return next((style for key, style in plan.items() if fnmatch.fnmatchcase(f".{module}", f"*.{key}")), None)


def expected_keys(config: Any) -> KVSpec | None:
    """What each layer caches if the config's usual keys tell."""
    heads, hidden = _size(config, "num_attention_heads"), _size(config, "hidden_size")
    if not (heads and hidden):
        return None
    return KVSpec(_size(config, "num_key_value_heads") or heads, _size(config, "head_dim") or hidden // heads)


def _size(config: Any, *keys: str) -> int | None:
    """The first of `keys` that is one number for all layers."""
    stored = (vars(config).get(config.attribute_map.get(key, key)) for key in keys)
    return next((size for size in stored if isinstance(size, int) and size > 0), None)


def hosted_spec(config: Any, meta: MetaModel, hosting: Hosting) -> HostedSpec:
    text, scalar = meta.text_config, is_classifier(config)
    rows, width = meta.head.weight.shape
    embedding = f"{meta.embedding_name}.weight"
    outside = {
        name: _weight_map(meta, hosting, name, meta.path(name), name)
        for name in meta.tensors
        if meta.layer_of(name) is None and name != embedding
    }
    early = {name for name, each in outside.items() if each.buffer or pattern(name) in hosting.before_layers}
    before = (
        WeightMap(meta.path(embedding), {embedding: (*meta.embedding.weight.shape,)}, "embedding", "vocabulary"),
        *(outside[name] for name in outside if name in early),
    )
    after = (
        *(outside[name] for name in outside if name not in early),
        WeightMap("output_layer.weight", {f"{meta.head_name}.weight": (rows, width)}, "head", "vocabulary"),
    )
    layers: Any = tuple(_layer(meta, hosting, index) for index in range(len(meta.layers)))
    positions = getattr(text, "max_position_embeddings", None) or 0
    limit = hosting.table_length or hosting.rope_length
    return HostedSpec(
        hf_config=text,
        layers=layers,
        final_norm=HostedBlock(name=""),
        hidden_size=getattr(text, "hidden_size", None) or width,
        vocab_size=rows,
        max_positions=limit or (positions if positions > 0 else _UNLIMITED_POSITIONS),
        length_limit=limit,
        embedding_scale=1.0,
        logit_softcap=hosting.logit_softcap,
        attention_dropout=0.0,
        tied=meta.tied and not scalar,
        head="scalar" if scalar else "vocabulary",
        num_labels=config.num_labels if scalar else 1,
        dtype=str(config.dtype or text.dtype or "float32").removeprefix("torch."),
        hosting=hosting,
        model_config=config,
        before_layers=before,
        after_layers=after,
        built_vocab_size=rows,
        sharing_modules=frozenset(name.rpartition(".")[0] for pair in meta.aliases.items() for name in pair),
    )


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def _layer(meta: MetaModel, hosting: Hosting, index: int) -> HostedBlock:
    text, prefix = meta.text_config, f"{meta.layers_name}.{index}"
    inner = {name: name.removeprefix(f"{prefix}.") for name in meta.tensors if name.startswith(f"{prefix}.")}
    maps = tuple(_weight_map(meta, hosting, name, own, own) for name, own in inner.items())
    counts = {
        (TP, shape[each.split == "columns"], "channels")
        for each in maps
        for shape in each.shapes.values()
        if each.split != "whole"
    }
    if counts and (keys := expected_keys(text)):
        heads = _size(text, "num_attention_heads") or keys.heads
        counts |= {(TP, heads, "attention heads"), (TP, keys.heads, "key-value groups")}
    experts = _size(text, "num_experts", "num_local_experts", "n_routed_experts")
    chosen = _size(text, "num_experts_per_tok")
    return HostedBlock(
        name=prefix,
        maps=maps,
        counts=tuple(sorted(counts)),
        keys=expected_keys(text) if hosting.caches_keys else None,
        hidden_size=meta.embedding.weight.shape[1],
        active_experts=chosen / experts if chosen and experts else 1.0,
    )


def _weight_map(meta: MetaModel, hosting: Hosting, name: str, path: str, listed_as: str) -> WeightMap:
    tensor, (module, attribute), parent = meta.tensors[name], meta.owner(name), name.rpartition(".")[0]
    frozen = not (isinstance(tensor, nn.Parameter) and tensor.requires_grad) or pattern(name) in hosting.unused
    # An adapter acts on one module, but once merged it would act on all that share the weight.
    shared = f"{parent}.weight" in meta.aliases.values()
    linear = isinstance(module, nn.Linear) and pattern(parent) in hosting.linears and not shared
    kind: Kind = "linear" if linear else "norm" if tensor.dim() < 2 else "gate"
    kind = "table" if kind == "gate" and isinstance(module, nn.Embedding) else kind
    split = _SPLITS.get(planned_style(meta, parent), "whole") if linear else "whole"
    if (split, attribute) == ("columns", "bias"):
        split = "whole"
    return WeightMap(path, {listed_as: tuple(tensor.shape)}, kind, split, buffer=frozen)
