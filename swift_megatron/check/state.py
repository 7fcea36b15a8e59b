"""The bytes of weights, gradients and optimizer state, laid out as Megatron's data-parallel buffers lay them out."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from swift_megatron.check.parameters import Parameter
from swift_megatron.config import TrainConfig
from swift_megatron.engine.muon.plan import workspace_bytes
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
        copies: The most that an update copies of the gradients.
    """

    weights: int
    gradients: int
    optimizer: NDArray[np.int64]
    offloaded: NDArray[np.int64]
    copies: int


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
    masters, moments, reduced = np.zeros_like(ranks), np.zeros_like(ranks), []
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
                share, of_matrices = shares[:, ranks // split]
            else:
                length = sum(each.elements for each in parameters)
                share, of_matrices = np.full_like(ranks, length), 0
            weights += length * size
            gradients += (buffer := length * (4 if config.main_grads_dtype == "fp32" else size))
            reduced.append(buffer * (config.use_distributed_optimizer and len(ranks) > split))
            # Muon keeps one fp32 moment where Adam keeps two.
            moments += share * _moment_bytes(config) - 4 * of_matrices * config.uses_muon
            masters += share * (size < 4)
    on_host = config.optimizer_offload_fraction * (
        on_gpu and config.optimizer_cpu_offload and config.optimizer == "adam"
    )
    offloaded = (moments * on_host).astype(np.int64)
    # Gloo reduce-scatters a copy of a buffer, and overlapped reductions are all under way together.
    sent = 0 if on_gpu else sum(reduced) if config.overlap_grad_reduce else max(reduced, default=0)
    widened = 4 * int(masters.max()) * (config.main_grads_dtype != "fp32")
    return State(weights, gradients, 4 * masters + moments - offloaded, offloaded, max(sent, widened))


def update_bytes(chunks: Chunks, config: TrainConfig, layout: Layout) -> int:
    """What Muon allocates during an update, when the activations are gone."""
    matrices = [each for chunk in chunks for each in chunk if each.trained and each.matrix and config.uses_muon]
    total = sum(each.elements * (layout.ep * layout.etp if each.expert else layout.tp) for each in matrices)
    return workspace_bytes(max((each.matrix for each in matrices), default=0), total)


def _sharded_buffer(parameters: Sequence[Parameter], shards: int, bucket_size: float) -> tuple[int, NDArray[np.int64]]:
    """A buffer's padded length, and two rows: each shard's elements of all parameters, and of Muon's matrices.

    Every bucket is sharded by itself.
    """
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
    counts = [(each.elements, each.elements * bool(each.matrix)) for each in reversed(parameters)]
    filled = np.cumsum([(0, 0), *counts], axis=0).repeat(2, axis=0)[1:-1]
    cuts = np.linspace(ends[:-1], ends[1:], shards + 1)
    shares = [np.diff(np.interp(cuts, edges, column).round(), axis=0).sum(1) for column in filled.T]
    return ends[-1], np.array(shares, np.int64)


def _item_sizes(config: TrainConfig, dtype: str) -> tuple[int, int]:
    """Bytes in an element of the base model and of an adapter."""
    return item_size(dtype), item_size(config.lora_dtype or dtype)


def _moment_bytes(config: TrainConfig) -> int:
    if config.optimizer == "sgd":
        return 4 if config.sgd_momentum else 0
    return _BYTES[config.exp_avg_dtype] + _BYTES[config.exp_avg_sq_dtype]
