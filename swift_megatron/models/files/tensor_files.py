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
# Of a block: a slice without a step for each of the first axes.
Index = tuple[slice, ...]

SHARD_BYTES = 5 * 10**9
_HASHING_THREADS = 8
_DTYPES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16", "BOOL": "bool"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_DTYPES |= {
    f"{code}{bits}": f"{kind}{bits}" for code, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
}
_DTYPE_NAMES = {f"torch.{name}": code for code, name in _DTYPES.items()}


class TensorFiles:
    """The tensors of `<stem>.safetensors`, or of the shards that its index lists. Only headers are read here.

    Attributes:
        dtypes: Each tensor's, as torch names it.
        unchecked: The files that `manifest` has a checksum for. Each is compared with it before it is first read.
    """

    def __init__(self, folder: Path, stem: str = "model", manifest: Manifest | None = None) -> None:
        self.folder = folder
        self._track(listed_files(folder, f"{stem}.safetensors"), manifest)
        self.dtypes: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._path_of: dict[str, Path] = {}
        for path in self.paths:
            # With numpy's name, the library leaves torch unimported.
            with _open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    header = file.get_slice(name)
                    self.shapes[name], self._path_of[name] = tuple(header.get_shape()), path
                    self.dtypes[name] = _DTYPES.get(header.get_dtype(), header.get_dtype())

    def read(self, name: str, block: Index = ()) -> Tensor:
        if name in self._held:
            self._refuse_rewritten(self._path_of[name])
            return self._held[name].get_tensor(name)[block]
        self.check(self._path_of[name])
        # Opened for each read, so that the mapped pages do not stay in the process's memory.
        with _open(self._path_of[name]) as file:
            return file.get_slice(name)[block] if block else file.get_tensor(name)

    def hold(self, names: list[str]) -> None:
        """Map the files of these tensors now, so that they can still be read after their folder is removed."""
        for path in {self._path_of[name] for name in names}:
            self._held |= dict.fromkeys((name for name in names if self._path_of[name] == path), _open(path))

    def _refuse_rewritten(self, path: Path) -> None:
        """A mapping outlives a file that is removed or replaced, but shows what is written over it."""
        before, now = self._stamps[path], _stamp(path)
        if before and now and now != before and now[2] == before[2]:
            raise ModelError(f"{path} was overwritten, and with it tensors that a saved model must carry over")

    def check(self, path: Path) -> None:
        if self._manifest and path in self.unchecked:
            self._manifest.check_contents([path.relative_to(self.folder).as_posix()])
            self.unchecked.remove(path)

    def require_unchanged(self) -> None:
        """Call it after loading: what was read, and hashed, must all have come from the same files."""
        for path, stamp in self._stamps.items():
            if (_stamp(path) or ())[:2] != (stamp or ())[:2]:
                raise ModelError(f"{path} was changed or removed while it was being loaded. Start the command again.")

    @functools.cached_property
    def digests(self) -> list[bytes]:
        """The SHA-256 of each of `paths`."""
        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            return list(pool.map(_sha256, self.paths))

    def _track(self, paths: list[Path], manifest: Manifest | None) -> None:
        self.paths, self._manifest = paths, manifest
        self._held: dict[str, Any] = {}
        self._stamps = {path: _stamp(path) for path in paths}
        self.unchecked = {self.folder / name for name in manifest.files} & set(paths) if manifest else set()


class UnreadFiles(TensorFiles):
    """Stands for weights that need not be there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder


class DerivedFiles(TensorFiles):
    """Other tensors, which are computed from those of the same files."""

    def __init__(self, files: TensorFiles) -> None:
        self._files, self.folder, self.paths, self.unchecked = files, files.folder, files.paths, files.unchecked

    def check(self, path: Path) -> None:
        self._files.check(path)

    def require_unchanged(self) -> None:
        self._files.require_unchanged()

    @functools.cached_property
    def digests(self) -> list[bytes]:
        return self._files.digests


class JoinedFiles(DerivedFiles):
    """The tensors of `files`, and some `more` from the same folder."""

    def __init__(self, files: TensorFiles, more: TensorFiles) -> None:
        super().__init__(files)
        self._more, self.shapes = more, files.shapes | more.shapes

    def read(self, name: str, block: Index = ()) -> Tensor:
        return (self._more if name in self._more.shapes else self._files).read(name, block)


def listed_files(folder: Path, name: str) -> list[Path]:
    """The file of this name, or the shards that its index lists."""
    index = folder / f"{name}.index.json"
    if not index.exists():
        return [folder / name]
    try:
        return [folder / each for each in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} is damaged ({error}). Download or save it again.") from None


def spans(shape: tuple[int, ...], block: Index) -> list[range]:
    """The positions of a block along every axis."""
    return [range(size)[cut] for size, cut in zip(shape, (*block, *[slice(None)] * len(shape)), strict=False)]


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


def _sha256(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}. Restore it and start the command again.") from None


def _open(path: Path, framework: str = "pt") -> Any:
    if not path.exists():
        raise ModelError(f"{path} is missing. Download the weights, or save them with save_pretrained.")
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
