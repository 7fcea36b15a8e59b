"""Captures decode steps as CUDA graphs: launching a small batch's kernels takes longer than running them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor


@dataclass(frozen=True)
class Graph:
    """Graphs share their memory, so `output` is valid only until the next replay of any of them."""

    recording: torch.cuda.CUDAGraph
    output: Tensor

    def replay(self) -> Tensor:
        self.recording.replay()
        return self.output


class GraphPool:
    """Ranks that share a collective must capture, and then replay, the same graphs in the same order."""

    def __init__(self) -> None:
        self._handle = torch.cuda.graph_pool_handle()
        self._graphs: list[Graph] = []
        self._megatron_buffers: list[Tensor] = []

    def capture(self, function: Callable[[], Tensor]) -> Graph:
        """Runs `function` once, and records a second call."""
        recording, stream = torch.cuda.CUDAGraph(), _capture_stream()
        # Compilation, cuBLAS workspaces and NCCL communicators all start on first use, which a capture forbids.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
        # NCCL's watchdog thread goes on making CUDA calls meanwhile.
        capturing = torch.cuda.graph(recording, pool=self._handle, stream=stream, capture_error_mode="thread_local")
        with _without_rng_forks(), capturing:
            output = function()
        # SP gathers into a buffer that Megatron replaces when a longer pack comes. The graph still writes the old one.
        self._megatron_buffers += parallel_state.get_global_memory_buffer().buffer.values()
        self._graphs.append(Graph(recording, output))
        return self._graphs[-1]

    def close(self) -> None:
        """NCCL cannot destroy a communicator while a graph that uses it lives, even if only in a traceback."""
        for graph in self._graphs:
            graph.recording.reset()
        self._graphs.clear()
        self._megatron_buffers.clear()


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    # cuBLAS keeps a workspace for each stream that it meets.
    return torch.cuda.Stream()


@contextlib.contextmanager
def _without_rng_forks() -> Iterator[None]:
    """Under SP Megatron reseeds the generator for dropout, even in eval mode, and torch refuses that in a capture."""
    tracker = tensor_parallel.get_cuda_rng_tracker()
    tracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    try:
        yield
    finally:
        del tracker.fork
