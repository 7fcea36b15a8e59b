"""Buckets of weights that vLLM 0.32 and 0.36 both receive in one broadcast, and unpack alike.

Both releases cut the tensors of an update into chunks, by different rules. 0.32 puts them end to end, and cuts after
the one that passes its buffer's size. 0.36 starts each at a multiple of 16 bytes, and cuts at exactly that size.
They agree on an update that fits the buffer and needs no padding, so each bucket is sent as such an update.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from swift_megatron.errors import RunError
from swift_megatron.models.files.tensor_files import TensorInfo
from swift_megatron.utils.buckets import plan_buckets, round_up

BUCKET_BYTES = 256 << 20
_ALIGNMENT = 16

Bucket = Sequence[TensorInfo]


def plan_updates(manifest: Sequence[TensorInfo]) -> list[list[TensorInfo]]:
    return plan_buckets(manifest, tensor_bytes, BUCKET_BYTES, must_end=lambda info: tensor_bytes(info) % _ALIGNMENT > 0)


def packing_options(buckets: Sequence[Bucket]) -> dict[str, Any]:
    """For the server's `init_info`. It allocates only what each bucket needs, whatever the buffer's size."""
    largest = max(sum(map(tensor_bytes, bucket)) for bucket in buckets)
    return {"packed": True, "packed_buffer_size_bytes": round_up(largest, _ALIGNMENT)}


def update_info(bucket: Bucket) -> dict[str, Any]:
    return {
        "names": [name for name, _, _ in bucket],
        "dtype_names": [str(dtype).removeprefix("torch.") for _, dtype, _ in bucket],
        "shapes": [list(shape) for _, _, shape in bucket],
    }


def pack(bucket: Bucket, stream: Iterator[tuple[str, Tensor]]) -> Tensor:
    """The bytes of the stream's next tensors, which must be the bucket's."""
    parts = []
    for declared, (name, tensor) in zip(bucket, islice(stream, len(bucket)), strict=True):
        # NCCL carries bare bytes, so a tensor out of place would load as another one.
        if (name, tensor.dtype, tuple(tensor.shape)) != declared:
            raise RunError(f"expected {declared}, but got {name}, {tensor.dtype}, {tuple(tensor.shape)}.")
        parts.append(tensor.contiguous().view(-1).view(torch.uint8))
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def tensor_bytes(info: TensorInfo) -> int:
    _, dtype, shape = info
    return math.prod(shape) * dtype.itemsize
