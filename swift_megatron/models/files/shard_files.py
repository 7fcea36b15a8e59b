"""Reads any block of any tensor from a checkpoint's shards, whatever layout wrote them.

Megatron's loader finds blocks through `.metadata`, a pickle. Here `index.json` says the same, so no code can run.
"""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from swift_megatron.errors import CheckpointError
from swift_megatron.models.files.manifest import Manifest
from swift_megatron.models.files.pickle_files import PICKLES, PickleFiles
from swift_megatron.models.files.tensor_files import Index, TensorFiles, spans

if TYPE_CHECKING:
    from torch import Tensor

SHARDS = "megatron"
INDEX_FILE = f"{SHARDS}/index.json"
POLICY_WEIGHTS = "policy/weights/"


@dataclass(frozen=True)
class StoredBlock:
    """`length` bytes of `file`, from `start`, hold the block of this `shape` at `offset` in a whole tensor."""

    offset: list[int]
    shape: list[int]
    file: str
    start: int
    length: int


class Shards:
    def __init__(self, manifest: Manifest) -> None:
        import torch

        self.folder = manifest.folder
        names = [name for name in manifest.files if name.startswith(f"{SHARDS}/")]
        manifest.check_sizes(names)
        self.paths = [self.folder / name for name in names if name.endswith(".distcp")]
        try:
            manifest.check_contents([INDEX_FILE])
            index = json.loads((self.folder / INDEX_FILE).read_bytes())
            self.shapes = {key: tuple(tensor["shape"]) for key, tensor in index.items()}
            self.dtypes = {key: getattr(torch, tensor["dtype"]) for key, tensor in index.items()}
            self._blocks = {key: [StoredBlock(**block) for block in tensor["blocks"]] for key, tensor in index.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{self.folder / INDEX_FILE} cannot be read ({error!r}). Restore it.") from None

    def read_into(self, target: Tensor, key: str, offset: tuple[int, ...]) -> None:
        """Fill `target`, in its own dtype and on its own device, with the block at `offset`."""
        filled = 0
        for block in self._blocks[key]:
            starts = list(map(max, offset, block.offset))
            stops = list(map(min, _ends(offset, target.shape), _ends(block.offset, block.shape)))
            if all(start < stop for start, stop in zip(starts, stops, strict=True)):
                overlap = target[_between(starts, stops, offset)]
                filled += overlap.copy_(self._load(block)[_between(starts, stops, block.offset)]).numel()
        if filled != target.numel():
            raise CheckpointError(f"{self.folder} does not hold all of the tensor {key}. Use another checkpoint.")

    def _load(self, block: StoredBlock) -> Tensor:
        import torch

        path = self.folder / SHARDS / Path(block.file).name
        try:
            with path.open("rb") as file:
                file.seek(block.start)
                return torch.load(io.BytesIO(file.read(block.length)), map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, pickle.UnpicklingError):
            raise CheckpointError(f"{path} holds no tensor at byte {block.start}. Use another checkpoint.") from None


class ShardFiles(TensorFiles):
    """The policy's weights in a checkpoint that has no safetensors, under the names that its spec gives them."""

    def __init__(self, manifest: Manifest) -> None:
        self._shards, self.folder, self.manifest = Shards(manifest), manifest.folder, manifest
        self._track(self._shards.paths, manifest)
        self.shapes = {
            key.removeprefix(POLICY_WEIGHTS): shape
            for key, shape in self._shards.shapes.items()
            if key.startswith(POLICY_WEIGHTS)
        }

    def read(self, name: str, block: Index = ()) -> Tensor:
        import torch

        for path in sorted(self.unchecked):
            self.check(path)
        key, wanted = POLICY_WEIGHTS + name, spans(self.shapes[name], block)
        tensor = torch.empty([len(span) for span in wanted], dtype=self._shards.dtypes[key])
        self._shards.read_into(tensor, key, tuple(span.start for span in wanted))
        return tensor


def open_tensors(folder: Path, stem: str = "model") -> TensorFiles:
    manifest = Manifest.find(folder)
    if not any(folder.glob(f"{stem}*.safetensors*")):
        if manifest and INDEX_FILE in manifest.files:
            return ShardFiles(manifest)
        if any(folder.glob(f"{PICKLES[stem]}*")):
            return PickleFiles(folder, stem)
    return TensorFiles(folder, stem, manifest)


def _ends(offset: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [start + size for start, size in zip(offset, shape, strict=True)]


def _between(starts: list[int], stops: list[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(starts, stops, origin, strict=True))
