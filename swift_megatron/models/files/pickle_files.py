"""The `.bin` files of `torch.save`, read through `weights_only` so that no code in them runs."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from swift_megatron.errors import ModelError
from swift_megatron.models.files.tensor_files import Index, TensorFiles, listed_files

if TYPE_CHECKING:
    from torch import Tensor

PICKLES = {"model": "pytorch_model.bin", "adapter_model": "adapter_model.bin"}


class PickleFiles(TensorFiles):
    def __init__(self, folder: Path, stem: str = "model") -> None:
        self.folder = folder
        self._track(listed_files(folder, PICKLES[stem]), None)
        self._loaded: dict[Path, dict[str, Tensor]] = {}
        self.shapes, self.dtypes, self._path_of = {}, {}, {}
        for path in self.paths:
            for name, tensor in _load(path).items():
                self.shapes[name], self._path_of[name] = tuple(tensor.shape), path
                self.dtypes[name] = str(tensor.dtype).removeprefix("torch.")

    def read(self, name: str, block: Index = ()) -> Tensor:
        path = self._path_of[name]
        if name in self._held:
            self._refuse_rewritten(path)
            return self._held[name][block]
        if path not in self._loaded:
            # One file at a time, so that the pages of the others leave the process's memory.
            self._loaded = {path: _load(path)}
        return self._loaded[path][name].detach()[block].clone()

    def require_unchanged(self) -> None:
        self._loaded = {}
        super().require_unchanged()

    def hold(self, names: list[str]) -> None:
        for path in {self._path_of[name] for name in names}:
            tensors = _load(path)
            self._held |= {name: tensors[name].detach() for name in names if self._path_of[name] == path}


def _load(path: Path) -> dict[str, Tensor]:
    import torch

    if not path.exists():
        raise ModelError(f"{path} is missing. Download or save the weights again.")
    try:
        # The format from before torch 1.6 is no zip archive, and cannot be mapped.
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # An unpickler that meets damaged bytes may raise anything.
        raise ModelError(
            f"{path} is damaged, or holds objects that only running its code could load ({type(error).__name__}). "
            "Download it again, or convert it to safetensors."
        ) from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        raise ModelError(f"{path} is not a dictionary of tensors. Save the model with save_pretrained.")
    return tensors
