"""CUDA graphs. A replay repeats fixed operators on fixed addresses and runs none of the Python around them."""

import contextlib
import weakref

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.support.emulator import counts
from tests.support.emulator.placement import DeviceFault, mark_of, on_device, state, storage_of, tensors_in, unobserved


class Graph:
    def __init__(self, *args, **kwargs):
        self.reset()

    def reset(self):
        self.identity = object()
        self._calls, self._undo, self._borrowed = [], [], {}

    def pool(self):
        return 0, 0

    def capture_begin(self, *args, **kwargs):
        counts.count("captures", "graph")
        state.graph = self

    def capture_end(self):
        """A real capture runs nothing, so take back what this one wrote, and spoil what it computed."""
        state.graph = None
        with unobserved(), torch.no_grad():
            for tensor, before in reversed(self._undo):
                tensor.copy_(before)
            for *_, results in self._calls:
                for result in results:
                    if result.is_floating_point() and mark_of(result, "graph") is self.identity:
                        result.data.fill_(torch.nan)
        self._undo = []

    def record(self, kernel, args, kwargs, written):
        """Run it too, because the next operator needs operands."""
        self._undo += [(each.data, each.clone()) for each in written if mark_of(each, "graph") is not self.identity]
        frozen = tree_map_only(Tensor, self._by_address, (args, kwargs))
        result = kernel(*args, **kwargs)
        given = {id(storage_of(each)) for each in tensors_in((args, kwargs))}
        new = [each.data if id(storage_of(each)) not in given else None for each in tensors_in(result)]
        self._calls.append((kernel, *frozen, new, [each for each in new if each is not None]))
        return result

    def replay(self):
        counts.count("launches", "graph replay")
        for address, storage in self._borrowed.items():
            if storage() is None or storage().data_ptr() != address:
                raise DeviceFault("A graph was replayed after memory that it uses had been freed or moved.")
        with unobserved(), torch.inference_mode():
            for kernel, args, kwargs, outputs, _ in self._calls:
                for output, value in zip(outputs, tensors_in(kernel(*args, **kwargs)), strict=True):
                    if output is not None:
                        output.copy_(value)

    def _by_address(self, tensor):
        """A graph owns what it allocates, holds a host scalar by value, and only points at everything else."""
        storage = storage_of(tensor)
        if mark_of(tensor, "graph") is self.identity:
            return tensor.data
        if not on_device(tensor) or not storage.nbytes():
            return tensor.detach().clone()
        self._borrowed[storage.data_ptr()] = weakref.ref(storage)
        pointer = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
        return torch.empty(0, dtype=tensor.dtype).set_(pointer, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextlib.contextmanager
def capture(graph, *args, **kwargs):
    """`torch.cuda.graph`, which begins by waiting for the device."""
    counts.sync("graph capture")
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()
