"""Safetensors files, read a block and written a tensor at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from swift_megatron.errors import ModelError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

TensorInfo = tuple[str, "torch.dtype", tuple[int, ...]]

SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {"torch.float32": "F32", "torch.bfloat16": "BF16", "torch.float16": "F16"}


class TensorFiles:
    """The tensors of `<stem>.safetensors`, or of the shards that its index lists. Only headers are read here."""

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self.folder = folder
        index = folder / f"{stem}.safetensors.index.json"
        names = [f"{stem}.safetensors"]
        if index.exists():
            try:
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError) as error:
                raise ModelError(f"{index} is damaged ({error}). Download or save it again.") from None
        self.paths = [folder / name for name in names]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._path_of: dict[str, Path] = {}
        for path in self.paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self._path_of[name] = path

    def read(self, name: str, block: tuple[slice, ...] = (slice(None),)) -> Tensor:
        # Opened for each read, so that the mapped pages do not stay in the process's memory.
        with _open(self._path_of[name]) as file:
            return file.get_slice(name)[block]


def _open(path: Path) -> Any:
    if not path.exists():
        raise ModelError(f"{path} is missing. Weights load from safetensors files only; download or save them again.")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is cut short or damaged ({error}). Download or save it again.") from None


def write_tensors(folder: Path, stem: str, infos: Sequence[TensorInfo], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write `tensors`, which arrive in the order of `infos`. The library's writer would need them all at once."""
    import torch

    shards: list[dict[str, Any]] = []
    used = total = 0
    for name, dtype, shape in infos:
        size = math.prod(shape) * dtype.itemsize
        # PEFT reads no index, so an adapter is always one file.
        if not shards or (stem == "model" and used + size > SHARD_BYTES):
            shards.append({})
            used = 0
        shards[-1][name] = {"dtype": _DTYPE_NAMES[str(dtype)], "shape": shape, "data_offsets": [used, used + size]}
        used, total = used + size, total + size

    stream, weight_map = iter(tensors), {}
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        path = folder / f"{stem}{suffix}.safetensors"
        header = json.dumps({"__metadata__": {"format": "pt"}, **shard}).encode()
        header += b" " * (-len(header) % 8)
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for _, (name, tensor) in zip(shard, stream, strict=False):
                file.write(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
                weight_map[name] = path.name
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
