"""Safetensors files, read a block and written a tensor at a time."""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from swift_megatron.errors import ModelError
from swift_megatron.models.files.manifest import Manifest

if TYPE_CHECKING:
    import torch
    from torch import Tensor

TensorInfo = tuple[str, "torch.dtype", tuple[int, ...]]

SHARD_BYTES = 5 * 10**9
_HASHING_THREADS = 8
_DTYPE_NAMES = {"torch.float32": "F32", "torch.bfloat16": "BF16", "torch.float16": "F16"}


class TensorFiles:
    """The tensors of `<stem>.safetensors`, or of the shards that its index lists. Only headers are read here.

    Attributes:
        unchecked: The files that `manifest` has a checksum for. Each is compared with it before it is first read.
    """

    def __init__(self, folder: Path, stem: str = "model", manifest: Manifest | None = None) -> None:
        self.folder = folder
        index = folder / f"{stem}.safetensors.index.json"
        names = [f"{stem}.safetensors"]
        if index.exists():
            try:
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError) as error:
                raise ModelError(f"{index} is damaged ({error}). Download or save it again.") from None
        self._track([folder / name for name in names], manifest)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._path_of: dict[str, Path] = {}
        for path in self.paths:
            # With numpy's name, the library leaves torch unimported.
            with _open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self._path_of[name] = path

    def read(self, name: str, block: tuple[slice, ...] = ()) -> Tensor:
        self.check(self._path_of[name])
        # Opened for each read, so that the mapped pages do not stay in the process's memory.
        with _open(self._path_of[name]) as file:
            return file.get_slice(name)[block] if block else file.get_tensor(name)

    def check(self, path: Path) -> None:
        if self._manifest and path in self.unchecked:
            self._manifest.check_contents([path.relative_to(self.folder).as_posix()])
            self.unchecked.remove(path)

    def require_unchanged(self) -> None:
        """Call it after loading: what was read, and hashed, must all have come from the same files."""
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise ModelError(f"{path} was changed or removed while it was being loaded. Start the command again.")

    @functools.cached_property
    def digests(self) -> list[bytes]:
        """The SHA-256 of each of `paths`."""
        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            return list(pool.map(_sha256, self.paths))

    def _track(self, paths: list[Path], manifest: Manifest | None) -> None:
        self.paths, self._manifest = paths, manifest
        self._stamps = {path: _stamp(path) for path in paths}
        self.unchecked = {self.folder / name for name in manifest.files} & set(paths) if manifest else set()


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _sha256(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}. Restore it and start the command again.") from None


def _open(path: Path, framework: str = "pt") -> Any:
    if not path.exists():
        if pickled := next(path.parent.glob("*model*.bin"), None):
            raise ModelError(
                f"{path} is missing, and {pickled.name} is a pickle, which is never read. Weights load from "
                "safetensors files only: load the model in transformers or PEFT and call save_pretrained."
            )
        raise ModelError(f"{path} is missing. Weights load from safetensors files only; download or save them again.")
    try:
        return safe_open(path, framework=framework)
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
                file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
                weight_map[name] = path.name
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
