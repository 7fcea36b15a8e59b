"""How some stored tensors hold some of a model's, in both directions."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from swift_megatron.models.blocks.base import Shape
from swift_megatron.models.files.tensor_files import DerivedFiles, Index, TensorFiles, TensorInfo, spans

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    Infos = Mapping[str, tuple[torch.dtype, Shape]]


class Conversion(Protocol):
    @property
    def names(self) -> Collection[str]:
        """The model's tensors, in the order in which `write` takes them."""

    def read(self, files: TensorFiles, name: str, block: Index) -> Tensor: ...

    def describe(self, infos: Infos) -> list[TensorInfo]:
        """What `write` gives for tensors of these dtypes and shapes."""

    def write(self, tensors: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]: ...


@dataclass(frozen=True)
class Renamed:
    name: str
    stored: str

    @property
    def names(self) -> Collection[str]:
        return (self.name,)

    def read(self, files: TensorFiles, name: str, block: Index) -> Tensor:
        return files.read(self.stored, block)

    def describe(self, infos: Infos) -> list[TensorInfo]:
        return [(self.stored, *infos[self.name])]

    def write(self, tensors: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
        return ((self.stored, tensor) for tensor in tensors)


@dataclass(frozen=True)
class Copied:
    """One tensor that is stored under several names."""

    name: str
    stored: tuple[str, ...]

    @property
    def names(self) -> Collection[str]:
        return (self.name,)

    def read(self, files: TensorFiles, name: str, block: Index) -> Tensor:
        return files.read(self.stored[0], block)

    def describe(self, infos: Infos) -> list[TensorInfo]:
        return [(stored, *infos[self.name]) for stored in self.stored]

    def write(self, tensors: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
        return ((stored, tensor) for tensor in tensors for stored in self.stored)


@dataclass(frozen=True)
class Stacked:
    """One stored tensor that holds each of several as a view, and zeros where none lies.

    Attributes:
        views: Each tensor's positions along every stored axis. A single position drops the axis.
        transposed: Whether a view's last two axes are swapped.
    """

    stored: str
    shape: Shape
    views: Mapping[str, tuple[int | range, ...]]
    transposed: bool = False

    @property
    def names(self) -> Collection[str]:
        return self.views.keys()

    def index(self, name: str) -> tuple[int | slice, ...]:
        return tuple(at if isinstance(at, int) else slice(at.start, at.stop, at.step) for at in self.views[name])

    def shape_of(self, name: str) -> Shape:
        return tuple(self._swapped([len(at) for at in self.views[name] if isinstance(at, range)]))

    def transpose(self, stored: str) -> Stacked:
        """The same tensors in the transpose of this one."""
        views = {name: (*view[:-2], view[-1], view[-2]) for name, view in self.views.items()}
        return Stacked(stored, (*self.shape[:-2], self.shape[-1], self.shape[-2]), views, not self.transposed)

    def read(self, files: TensorFiles, name: str, block: Index) -> Tensor:
        cuts = iter(self._swapped([slice(span.start, span.stop) for span in spans(self.shape_of(name), block)]))
        view = [at[next(cuts)] if isinstance(at, range) else at for at in self.views[name]]
        around = tuple(slice(at.start, at.stop) if isinstance(at, range) else slice(at, at + 1) for at in view)
        steps = tuple(slice(None, None, at.step) if isinstance(at, range) else 0 for at in view)
        tensor = files.read(self.stored, around)[steps]
        return tensor.mT if self.transposed else tensor

    def describe(self, infos: Infos) -> list[TensorInfo]:
        return [(self.stored, infos[next(iter(self.views))][0], self.shape)]

    def write(self, tensors: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
        whole = None
        for name, tensor in zip(self.views, tensors, strict=True):
            whole = tensor.new_zeros(self.shape) if whole is None else whole
            whole[self.index(name)] = tensor.mT if self.transposed else tensor
        assert whole is not None
        yield self.stored, whole

    def _swapped(self, axes: list[Any]) -> list[Any]:
        return [*axes[:-2], axes[-1], axes[-2]] if self.transposed else axes


@dataclass(frozen=True)
class Converted:
    """One of transformers' `WeightConverter`s, which works on whole tensors.

    Attributes:
        stored: The stored tensors, in the converter's order, each with the source pattern that it matches.
        target: What transformers calls the first result, in `model`.
    """

    converter: Any
    stored: Sequence[tuple[str, str]]
    target: str
    model: Any = field(repr=False)
    names: Sequence[str] = ()

    def results(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        """Under transformers' names."""
        return self._run(copy.deepcopy(self.converter), [pattern for _, pattern in self.stored], tensors)

    def read(self, files: TensorFiles, name: str, block: Index) -> Tensor:
        results = self.results(files.read(stored) for stored, _ in self.stored)
        return list(results.values())[self.names.index(name)][block]

    def describe(self, infos: Infos) -> list[TensorInfo]:
        import torch

        empty = [torch.empty(infos[name][1], dtype=infos[name][0], device="meta") for name in self.names]
        return [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self.write(empty)]

    def write(self, tensors: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
        reverse = self.converter.reverse_transform()
        patterns = reverse.source_patterns * (len(self.names) // len(reverse.source_patterns))
        return zip((name for name, _ in self.stored), self._run(reverse, patterns, tensors).values(), strict=True)

    def _run(self, converter: Any, patterns: list[str], tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        for pattern, tensor in zip(patterns, tensors, strict=True):
            converter.add_tensor(self.target, self.target, pattern, tensor)
        results = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class ConvertedFiles(DerivedFiles):
    """Stored tensors under the names and in the forms that a model has.

    Attributes:
        conversions: The one that holds each of the model's tensors.
    """

    def __init__(self, files: TensorFiles, conversions: Mapping[str, Conversion], shapes: dict[str, Shape]) -> None:
        super().__init__(files)
        self.conversions, self.shapes = conversions, shapes

    def read(self, name: str, block: Index = ()) -> Tensor:
        return self.conversions[name].read(self._files, name, block)
