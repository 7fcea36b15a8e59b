"""The bytes of weights, gradients and optimizer state, laid out as Megatron's data-parallel buffers lay them out."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from swift_megatron.check.parameters import Parameter
from swift_megatron.config import TrainConfig
from swift_megatron.parallel.layout import Layout
from swift_megatron.utils.buckets import round_up

Chunks = list[list[Parameter]]

_BYTES = {"fp32": 4, "bf16": 2}


@dataclass(frozen=True)
class State:
    """One model on one pipeline stage.

    Attributes:
        optimizer: Master weights and moments on the device, for each rank of the stage.
        offloaded: Moments in host memory, for each rank.
    """

    weights: int
    gradients: int
    optimizer: NDArray[np.int64]
    offloaded: NDArray[np.int64]


def item_size(dtype: str) -> int:
    return {"float64": 8, "double": 8, "float32": 4, "float": 4}.get(dtype, 2)


def frozen_bytes(chunks: Chunks, config: TrainConfig, dtype: str) -> int:
    base, lora = _item_sizes(config, dtype)
    return sum(each.elements * (lora if each.lora else base) for chunk in chunks for each in chunk)


def without_shared(chunks: Chunks, policy: Chunks, *, changes: bool) -> Chunks:
    """What a model built from the policy's files holds beside the policy's frozen weights, which it shares."""
    frozen = {(each.name, each.elements) for chunk in policy for each in chunk if not each.trained}
    return [[each for each in chunk if each[:2] not in frozen or (changes and each.trained)] for chunk in chunks]


def trained_state(
    chunks: Chunks, config: TrainConfig, layout: Layout, stage: int, dtype: str, *, on_gpu: bool
) -> State:
    base, lora = _item_sizes(config, dtype)
    ranks = np.arange(layout.world // layout.pp)
    weights, gradients = (
        frozen_bytes([[each for each in chunk if not each.trained] for chunk in chunks], config, dtype),
        0,
    )
    masters, owned = np.zeros_like(ranks), np.zeros_like(ranks)
    for index, chunk in enumerate(chunks):
        buffers: dict[tuple[bool, bool], list[Parameter]] = defaultdict(list)
        own_dtype = config.lora_dtype not in (None, dtype)
        for each in chunk:
            if each.trained:
                buffers[each.expert, each.lora and own_dtype].append(each)
        # Only the first chunk's reduction is on the critical path, so only it is cut into buckets.
        bucketed = config.overlap_grad_reduce and stage == index == 0
        bucket_size = max(40_000_000, 1_000_000 * layout.dp) if bucketed else math.inf
        for (expert, adapter_dtype), parameters in buffers.items():
            size, split = lora if adapter_dtype else base, layout.ep * layout.etp if expert else layout.tp
            if config.use_distributed_optimizer:
                length, shares = _sharded_buffer(parameters, len(ranks) // split, bucket_size)
                share = shares[ranks // split]
            else:
                length = sum(each.elements for each in parameters)
                share = np.full_like(ranks, length)
            weights += length * size
            gradients += length * (4 if config.main_grads_dtype == "fp32" else size)
            owned += share
            masters += share * (size < 4)
    moments = owned * _moment_bytes(config)
    on_host = config.optimizer_offload_fraction * (
        on_gpu and config.optimizer_cpu_offload and config.optimizer == "adam"
    )
    offloaded = (moments * on_host).astype(np.int64)
    return State(weights, gradients, 4 * masters + moments - offloaded, offloaded)


def _sharded_buffer(parameters: Sequence[Parameter], shards: int, bucket_size: float) -> tuple[int, NDArray[np.int64]]:
    """A buffer's padded length, and the elements of parameters in each shard. Every bucket is sharded by itself."""
    multiple = math.lcm(shards, 128)
    edges, ends, position = [], [0], 0
    for each in reversed(parameters):
        position = round_up(position, 64)
        if each.tied and position > ends[-1]:
            ends.append(position := round_up(position, multiple))
        edges += [position, position := position + each.elements]
        if each.tied or position - ends[-1] >= bucket_size:
            ends.append(position := round_up(position, multiple))
    if position > ends[-1]:
        ends.append(round_up(position, multiple))
    filled = np.cumsum([0, *(each.elements for each in reversed(parameters))]).repeat(2)[1:-1]
    cuts = np.linspace(ends[:-1], ends[1:], shards + 1)
    return ends[-1], np.diff(np.interp(cuts, edges, filled).round(), axis=0).sum(1).astype(np.int64)


def _item_sizes(config: TrainConfig, dtype: str) -> tuple[int, int]:
    """Bytes in an element of the base model and of an adapter."""
    return item_size(dtype), item_size(config.lora_dtype or dtype)


def _moment_bytes(config: TrainConfig) -> int:
    if config.optimizer == "sgd":
        return 4 if config.sgd_momentum else 0
    return _BYTES[config.exp_avg_dtype] + _BYTES[config.exp_avg_sq_dtype]
