"""Replays decoding passes as CUDA graphs: launching a small batch's kernels takes longer than running them."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from swift_megatron.rollout.built_in.cache import DecodeShape

# A capture costs a few passes, so a shape must last this long to earn one.
EAGER_PASSES = 3
SHORTEST_ANSWER_BUCKET = 256


def is_self_contained(megatron_config: Any) -> bool:
    """Whether a chunk's pass is free of collectives, of sizes that depend on routing, and of Transformer Engine."""
    return (
        megatron_config.tensor_model_parallel_size == 1
        and not megatron_config.num_moe_experts
        and megatron_config.transformer_impl == "local"
    )


def uses_graphs(device: torch.device, megatron_config: Any) -> bool:
    return device.type == "cuda" and is_self_contained(megatron_config)


def bucket(shape: DecodeShape, limit: DecodeShape) -> DecodeShape:
    """One of a few shapes that holds `shape` and fits a cache of size `limit`."""
    rows = min(_power_of_two(shape.rows), limit.rows)
    return DecodeShape(
        rows=rows,
        prompts=min(_power_of_two(shape.prompts), limit.prompts),
        width=min(rows, limit.width),
        prompt_length=limit.prompt_length,
        answer_length=min(max(_power_of_two(shape.answer_length), SHORTEST_ANSWER_BUCKET), limit.answer_length),
    )


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    # cuBLAS keeps a workspace for each stream that it meets.
    return torch.cuda.Stream()


class Graphs:
    """The graphs of one cache. They share their memory, so an output is valid only until the next `run`."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._passes: Counter[Hashable] = Counter()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def run(self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`. It must launch the same kernels whenever `key` is the same, and bear repeating."""
        self._passes[key] += 1
        if self._passes[key] <= EAGER_PASSES:
            return function(*inputs)
        if key not in self._captured:
            self._captured[key] = self._capture(function, [tensor.clone() for tensor in inputs])
        graph, buffers, output = self._captured[key]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return output

    def _capture(
        self, function: Callable[..., Tensor], buffers: list[Tensor]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
        # Whatever compiles or allocates on first use must do so before the capture.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*buffers)
        # NCCL's watchdog thread goes on making CUDA calls meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
            output = function(*buffers)
        return graph, buffers, output
