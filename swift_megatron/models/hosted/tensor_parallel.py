"""Adds TP's collectives to the modules whose weights the spec splits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as copy_to_ranks
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as sum_over_ranks
from torch import Tensor

from swift_megatron.models.hosted.stage import Stage
from swift_megatron.models.hosted.tensor_maps import planned_style

# Each rank applies these to its own heads. Some of transformers' plans leave them out.
_HEAD_NORMS = ("q_norm", "k_norm", "q_layernorm", "k_layernorm", "query_layernorm", "key_layernorm")


def split_modules(stage: Stage, group: dist.ProcessGroup) -> None:
    splits = {name: each.split for each in stage.architecture.weights() for name in each.shapes}
    split_parents = {name.rsplit(".", 2)[0] for name, split in splits.items() if split == "rows"}
    for name, (module, attribute) in stage.tensor_names.items():
        owner, tensor = name.rpartition(".")[0], getattr(module, attribute)
        parent, _, leaf = owner.rpartition(".")
        on_own_heads = leaf in _HEAD_NORMS or planned_style(stage.meta, owner) == "replicated_with_grad_allreduce"
        if splits[name] == "vocabulary":
            held = range(group.rank() * len(tensor), (group.rank() + 1) * len(tensor))
            module.padding_idx = module.padding_idx - held.start if module.padding_idx in held else None
            vars(module)["forward"] = functools.partial(_embed, module.forward, held, group)
        elif splits[name] != "whole":
            linear = _by_rows if splits[name] == "rows" else _by_columns
            vars(module)["forward"] = functools.partial(linear, module, group)
        elif on_own_heads and parent in split_parents and tensor.requires_grad:
            tensor.register_hook(functools.partial(_summed, group))


def _embed(forward: Callable[[Tensor], Tensor], held: range, group: dist.ProcessGroup, ids: Tensor) -> Tensor:
    own = (ids >= held.start) & (ids < held.stop)
    return sum_over_ranks(forward(torch.where(own, ids - held.start, 0)) * own[..., None], group=group)


def _by_rows(linear: Any, group: dist.ProcessGroup, inputs: Tensor) -> Tensor:
    return F.linear(copy_to_ranks(inputs, group=group), linear.weight, linear.bias)


def _by_columns(linear: Any, group: dist.ProcessGroup, inputs: Tensor) -> Tensor:
    output = sum_over_ranks(F.linear(inputs, linear.weight), group=group)
    return output.clone() if linear.bias is None else output + linear.bias


def _summed(group: dist.ProcessGroup, grad: Tensor) -> Tensor:
    total = grad.clone()
    dist.all_reduce(total, group=group)
    return total
