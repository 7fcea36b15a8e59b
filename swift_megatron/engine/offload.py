"""Frees the GPU memory under tensors, and later brings their contents back.

It moves storages, not tensors. So every view stays valid, whoever holds it: parameters in Megatron's buffers, the
optimizer's shards of them, and weights that two models share.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# torch rounds each pinned allocation up to a power of two, so one for each buffer could take twice the memory.
SLAB_BYTES = 256 << 20


class _Freed(NamedTuple):
    """`start` is the storage's place in the slabs, or None if its contents were dropped."""

    storage: torch.UntypedStorage
    device: torch.device
    nbytes: int
    start: int | None


class HostOffload:
    """The pinned memory stays allocated, because pinning it anew would take longer than the copies."""

    def __init__(self) -> None:
        self._slabs: list[Tensor] = []
        self._used = 0
        self._freed: list[_Freed] = []

    def offload(self, saved: Iterable[Tensor], dropped: Iterable[Tensor], staying: Iterable[Tensor]) -> None:
        """Free `saved` and `dropped`, apart from what shares memory with `staying`. The dropped come back as zeros."""
        moving: list[_Freed] = []
        seen = {tensor.untyped_storage().data_ptr() for tensor in staying}
        for save, tensors in ((True, saved), (False, dropped)):
            for tensor in tensors:
                storage = tensor.untyped_storage()
                if tensor.is_cuda and storage.nbytes() and storage.data_ptr() not in seen:
                    seen.add(storage.data_ptr())
                    moving.append(_Freed(storage, tensor.device, storage.nbytes(), self._used if save else None))
                    self._used += storage.nbytes() * save
        if not moving:
            return
        while len(self._slabs) * SLAB_BYTES < self._used:
            self._slabs.append(torch.empty(SLAB_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True))
        # Another stream, such as NCCL's, may still be writing.
        torch.cuda.synchronize()
        for freed in moving:
            for on_device, on_host in self._segments(freed):
                on_host.copy_(on_device, non_blocking=True)
        torch.cuda.synchronize()
        for freed in moving:
            freed.storage.resize_(0)
            self._freed.append(freed)

    def restore(self) -> None:
        """The copies are queued on the current stream."""
        while self._freed:
            freed = self._freed[-1]
            freed.storage.resize_(freed.nbytes)
            if freed.start is None:
                _bytes_of(freed).zero_()
            for on_device, on_host in self._segments(freed):
                on_device.copy_(on_host, non_blocking=True)
            self._freed.pop()
        self._used = 0

    def _segments(self, freed: _Freed) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching bytes on the device and in the slabs."""
        if freed.start is None:
            return
        on_device, done = _bytes_of(freed), 0
        while done < freed.nbytes:
            slab, offset = divmod(freed.start + done, SLAB_BYTES)
            size = min(SLAB_BYTES - offset, freed.nbytes - done)
            yield on_device[done : done + size], self._slabs[slab][offset : offset + size]
            done += size


def _bytes_of(freed: _Freed) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=freed.device).set_(freed.storage)
