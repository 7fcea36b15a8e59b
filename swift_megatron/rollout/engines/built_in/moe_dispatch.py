"""Sends tokens to experts with shapes that do not depend on the routing.

Megatron's all-to-all dispatcher reads each expert's token count on the host, in every layer. Here every rank of an
expert group gathers all tokens, computes what its own experts add to each, and a reduce-scatter sums those parts over
EP and ETP at once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from swift_megatron.models.gpt import PackedGPT
from swift_megatron.ops.grouped_matmul import has_grouped_kernel
from swift_megatron.parallel.collectives import gather_rows
from swift_megatron.utils.compiled import compiled_on_cuda

# Tokens gathered at a time. Each is copied for as many experts as it could choose on this rank.
GATHERED_TOKENS = 8192

# [n, hidden] fp32 from a layer, [n, hidden] tokens and their [n, local experts] probs, which are 0 where not routed.
LocalExperts = Callable[[Any, Tensor, Tensor], Tensor]


@contextlib.contextmanager
def static_dispatch(chunk: PackedGPT, device: torch.device, tokens_per_rank: int, *, decoding: bool) -> Iterator[None]:
    """Replaces the dispatch steps of the chunk's MoE layers. All ranks of an expert group give the same arguments.

    Modules are still called, so that LoRA's and DDP's hooks run.
    """
    config = chunk.config
    layers = [layer.mlp for layer in chunk.decoder.layers if hasattr(layer.mlp, "router")]
    if config.fp8 and not decoding:
        # FP8's experts take no spare rows, so a prefill keeps Megatron's dispatcher.
        layers = []
    # Where the experts need their counts on the host, a prefill can wait for them and a decode step cannot.
    reads_counts = config.fp8 or not has_grouped_kernel(device, config.params_dtype)
    local_experts = _run_all if decoding and reads_counts else _run_routed
    replaced: list[tuple[Any, str, Callable[..., Any]]] = []
    for layer in layers:
        # Tokens go out and come back a slice at a time, so one step does it all and the others pass their inputs on.
        compute = functools.partial(_dispatch_and_combine, layer, local_experts, tokens_per_rank)
        replaced += [(layer, step, lambda *inputs, **_: inputs[:2]) for step in ("preprocess", "dispatch")]
        replaced += [(layer, "routed_experts_compute", compute), (layer, "combine", lambda output: output)]
        replaced += [(layer.token_dispatcher, "combine_postprocess", lambda output: output)]
    for owner, step, function in replaced:
        setattr(owner, step, function)
    try:
        yield
    finally:
        for owner, step, _ in replaced:
            delattr(owner, step)


def _dispatch_and_combine(
    layer: Any, local_experts: LocalExperts, tokens_per_rank: int, hidden: Tensor, probs: Tensor
) -> tuple[Tensor, None]:
    group, tokens = parallel_state.get_expert_tensor_and_model_parallel_group(), hidden.flatten(0, 1)
    if padding := tokens_per_rank - len(tokens):
        tokens, probs = F.pad(tokens, (0, 0, 0, padding)), F.pad(probs, (0, 0, 0, padding))
    size = max(1, GATHERED_TOKENS // group.size())
    parts = [
        _exchange(layer, local_experts, *part, group)
        for part in zip(tokens.split(size), probs.split(size), strict=True)
    ]
    return (parts[0] if len(parts) == 1 else torch.cat(parts))[: len(hidden)].to(hidden.dtype).view_as(hidden), None


def _exchange(layer: Any, local_experts: LocalExperts, tokens: Tensor, probs: Tensor, group: Any) -> Tensor:
    if group.size() == 1:
        return local_experts(layer, tokens, probs)
    # As bytes, the two dtypes travel in one collective.
    own = [tokens.contiguous().view(torch.uint8), probs.contiguous().view(torch.uint8)]
    gathered = gather_rows(torch.cat(own, 1), group).flatten(0, 1).split([each.shape[1] for each in own], 1)
    tokens, probs = gathered[0].contiguous().view(tokens.dtype), gathered[1].contiguous().view(probs.dtype)
    held = layer.local_expert_indices
    added = local_experts(layer, tokens, probs[:, held[0] : held[-1] + 1])
    return tensor_parallel.reduce_scatter_to_sequence_parallel_region(added, group=group)


def _run_routed(layer: Any, tokens: Tensor, probs: Tensor) -> Tensor:
    """Sorts the choices by expert. Those of other ranks' experts go last, past the rows that the experts compute."""
    count = probs.shape[1]
    # A router with a trained scale for each expert can give negative weights.
    experts = probs.abs().topk(min(layer.config.moe_router_topk, count)).indices
    weights = probs.gather(1, experts)
    keys, tokens_per_expert = _sort_keys(weights, experts, count)
    order = keys.argsort(stable=True)
    rows, row_probs = _permute(tokens, weights, order)
    outputs, _ = layer.experts(rows, tokens_per_expert, row_probs)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return _unpermute(outputs, places, weights)


def _run_all(layer: Any, tokens: Tensor, probs: Tensor) -> Tensor:
    """Every expert takes every token. For a decode batch that costs little more than reading the experts' weights."""
    count, weights = probs.shape[1], probs.t()
    tokens_per_expert = torch.full((count,), len(tokens), device="cpu")
    outputs, _ = layer.experts(tokens.repeat(count, 1), tokens_per_expert, weights.flatten())
    return _sum_routed(outputs.view(count, *tokens.shape), weights, 0)


@compiled_on_cuda
def _sort_keys(weights: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    keys = torch.where(weights != 0, experts, count).flatten()
    return keys.int(), (keys[:, None] == torch.arange(count, device=keys.device)).sum(0)


@compiled_on_cuda
def _permute(tokens: Tensor, weights: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    return tokens.index_select(0, order // weights.shape[1]), weights.flatten().index_select(0, order)


@compiled_on_cuda
def _unpermute(outputs: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return _sum_routed(outputs.index_select(0, places).unflatten(0, weights.shape), weights, 1)


def _sum_routed(outputs: Tensor, weights: Tensor, dim: int) -> Tensor:
    # Select instead of multiplying: a row that no expert computed may hold NaN.
    return torch.where(weights[:, :, None] != 0, outputs, 0).sum(dim, dtype=torch.float32)
