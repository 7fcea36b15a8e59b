"""Keeps the sequences of a pack apart wherever a transformers layer mixes tokens."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from swift_megatron.models.hosted.meta_model import CannotHost
from swift_megatron.ops.attention import AttentionContext, PackedAttention
from swift_megatron.ops.packing import Segment, lay_out, prefixes_of
from swift_megatron.utils.transfer import to_device

_IMPLEMENTATION = "swift_megatron"
_MIXERS = re.compile(r"(Mixer|MambaLayer|DeltaNet|ShortConv|RecurrentBlock|(Linear|Lightning|Delta)Attention)$")
# Tensors that transformers hands to every attention function, and that change no score.
_HARMLESS = ("position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


class Unshared:
    """A pack's sequences one after another, each with its own copy of its prefixes."""

    def __init__(self, pack: Sequence[Segment], device: torch.device) -> None:
        bounds = [0, *accumulate(segment.length for segment in pack)]
        continued = {each for at, segment in enumerate(pack) if segment.length for each in prefixes_of(pack, at)}
        rows = [
            np.concatenate([np.arange(bounds[each], bounds[each + 1]) for each in (*prefixes_of(pack, last), last)])
            for last, segment in enumerate(pack)
            if segment.length and last not in continued
        ]
        self.lengths, self.tokens, self._device = list(map(len, rows)), bounds[-1], device
        copies = np.concatenate(rows)
        self._copies = to_device(copies, device)
        self._firsts = to_device(np.unique(copies, return_index=True)[1], device)

    def spread(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.index_select(dim, self._copies)

    def collect(self, tensor: Tensor, dim: int) -> Tensor:
        """The pack again. In a causal model all copies of a prefix are equal, so the first serves."""
        return tensor.index_select(dim, self._firsts)

    def attention(self) -> PackedAttention:
        return PackedAttention(lay_out([Segment(length) for length in self.lengths]), self._device)


@dataclass
class Tokens:
    """What the running layer's tokens belong to."""

    attention: AttentionContext

    @functools.cached_property
    def unshared(self) -> Unshared:
        assert isinstance(self.attention, PackedAttention)
        return Unshared(self.attention.layout.pack, self.attention.positions.device)


@dataclass
class Running:
    """Shared by a stage's modules, because not every model hands keyword arguments down to them.

    Attributes:
        seen: If it is a list, each attention call adds its layer, key heads, and sizes of keys and values.
    """

    tokens: Tokens | None = None
    layer: int = 0
    seen: list[tuple[int, ...]] | None = field(default=None, repr=False)


class _Window(NamedTuple):
    """Stands in for a mask. A layer that treats it as a tensor fails, and so runs one row at a time."""

    size: int


def _mask(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window | None:
    if use_vmap or (local_size and local_size == getattr(config, "attention_chunk_size", None)):
        raise CannotHost("its mask is neither causal nor a sliding window")
    return _Window(local_size) if local_size else None


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, t, d] in, and [1, t, heads, d] out."""
    unknown = [name for name, each in others.items() if isinstance(each, Tensor) and name not in _HARMLESS]
    if unknown or isinstance(attention_mask, Tensor) or len(query) > 1 or query.shape[2] != key.shape[2]:
        raise CannotHost("its attention picks keys or adds to the scores")
    running: Running = module._running
    assert running.tokens
    if query.shape[2] != len(running.tokens.attention.positions):
        raise CannotHost("its attention does not see the whole pack")
    if running.seen is not None:
        running.seen.append((running.layer, key.shape[1], key.shape[3], value.shape[3]))
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = attention_mask.size if attention_mask else None
    output = running.tokens.attention.attend(
        query, key, value, running.layer, scale, window, dropout, sinks=s_aux, softcap=softcap
    )
    return output[None].contiguous(), None


def find_mixers(module: nn.Module) -> list[nn.Module]:
    """The outermost recurrent and convolutional modules within a layer."""
    return [mixer for child in module.children() for mixer in ([child] if _is_mixer(child) else find_mixers(child))]


def _is_mixer(module: nn.Module) -> bool:
    """A model named "Linear" also puts that word in the name of its plain attention."""
    if not _MIXERS.search(type(module).__name__):
        return False
    return "ALL_ATTENTION_FUNCTIONS" not in inspect.unwrap(type(module).forward).__code__.co_names


def keep_apart(model: Any, layers: nn.ModuleList, running: Running) -> None:
    """Attention goes through ours, and each other mixer runs once for each sequence."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    for module in model.modules():
        vars(module)["_running"] = running
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = _IMPLEMENTATION
    for mixer in dict.fromkeys(mixer for layer in layers for mixer in find_mixers(layer)):
        vars(mixer)["forward"] = functools.partial(_for_each_sequence, mixer.forward, running)


def _for_each_sequence(forward: Callable[..., Any], running: Running, *args: Any, **kwargs: Any) -> Any:
    assert running.tokens
    unshared = running.tokens.unshared
    boundaries = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    inputs, structure = tree_flatten((args, {name: each for name, each in kwargs.items() if name not in boundaries}))

    def cut(each: Any) -> Sequence[Any]:
        if isinstance(each, Tensor) and each.shape[:2] == (1, unshared.tokens):
            return unshared.spread(each, 1).split(unshared.lengths, 1)
        return [each] * len(unshared.lengths)

    def join(*parts: Any) -> Any:
        by_token = isinstance(parts[0], Tensor) and parts[0].shape[:2] == (1, unshared.lengths[0])
        fits = by_token and [part.shape[1] for part in parts] == unshared.lengths
        return unshared.collect(torch.cat(parts, 1), 1) if fits else None

    calls = [tree_unflatten(own, structure) for own in zip(*map(cut, inputs), strict=True)]
    return tree_map(join, *(forward(*own_args, **own_kwargs) for own_args, own_kwargs in calls))
