"""FP8 and MXFP4 checkpoints, read as the tensors that they stand for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from swift_megatron.errors import ModelError
from swift_megatron.models.files.tensor_files import DerivedFiles, Index, TensorFiles, spans

if TYPE_CHECKING:
    from torch import Tensor

METHODS = ("fp8", "mxfp4")
# These scale activations and the KV cache, which training does not quantise.
_RUNTIME_SCALES = ("activation_scale", ".input_scale", ".qscale_act", ".k_scale", ".v_scale", ".kv_scale")
_PACKED = ("int8", "uint8")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class DequantisedFiles(DerivedFiles):
    """A weight is its stored values times the scale of their block. It is read in fp32, and no scale is listed."""

    def __init__(self, files: TensorFiles, quantization_config: dict[str, Any]) -> None:
        super().__init__(files)
        self._block_size = quantization_config.get("weight_block_size") or ()
        # A weight -> the names of its values and of its scales.
        self._stored: dict[str, tuple[str, str]] = {}
        self.shapes = {name: shape for name, shape in files.shapes.items() if not name.endswith(_RUNTIME_SCALES)}
        self.dtypes = dict(files.dtypes)
        for values, dtype in files.dtypes.items():
            scales = next((name for name in _scale_names(values) if name in files.shapes), None)
            if scales and (dtype in _PACKED or dtype.startswith("float8")):
                self._add(values, scales)
        for name in self.shapes.keys() - self._stored.keys():
            if files.dtypes[name].startswith("float8"):
                raise ModelError(f"{self.folder} lacks the scales of the FP8 tensor {name}. Download it again.")

    def _add(self, values: str, scales: str) -> None:
        name, shape = values.removesuffix("_blocks"), self.shapes.pop(values)
        del self.shapes[scales]
        if name != values:
            shape = (*shape[:-2], shape[-2] * shape[-1])
        if self._files.dtypes[values] in _PACKED:
            shape = (*shape[:-1], 2 * shape[-1])
        self._block_sizes(shape, scales)
        # gpt-oss packs along the inputs, and so stores the transpose of its weights.
        self.shapes[name] = shape if name == values else (*shape[:-2], shape[-1], shape[-2])
        self._stored[name], self.dtypes[name] = (values, scales), "float32"

    def is_quantised(self, name: str) -> bool:
        return name in self._stored

    def hold(self, names: list[str]) -> None:
        self._files.hold([stored for name in names for stored in self._stored.get(name, [name])])

    def read(self, name: str, block: Index = ()) -> Tensor:
        if name not in self._stored:
            return self._files.read(name, block)
        (values, scales), shape = self._stored[name], self.shapes[name]
        wanted = spans(shape, block)
        if name == values:
            return self._dequantised(values, scales, shape, wanted)
        shape, wanted = (*shape[:-2], shape[-1], shape[-2]), [*wanted[:-2], wanted[-1], wanted[-2]]
        return self._dequantised(values, scales, shape, wanted).mT

    def _dequantised(self, values: str, scales: str, shape: tuple[int, ...], wanted: list[range]) -> Tensor:
        import torch

        block = tuple(slice(span.start, span.stop) for span in wanted)
        if self._files.dtypes[values] in _PACKED:
            packed = self._files.read(values, block[:-1]).flatten(len(shape) - 1).view(torch.uint8)
            nibbles = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)[..., block[-1]]
            weight = torch.tensor([*_E2M1, *(-value for value in _E2M1)])[nibbles.int()]
        else:
            weight = self._files.read(values, block).float()
        factors = self._files.read(scales)
        factors = factors.reshape(*factors.shape, *[1] * (len(shape) - factors.dim()))
        exponents = factors.dtype == torch.uint8
        factors = factors if exponents else factors.float()
        for axis, (span, size) in enumerate(zip(wanted, self._block_sizes(shape, scales), strict=True)):
            factors = factors.index_select(axis, torch.arange(span.start, span.stop) // size)
        return weight.mul_((factors.float() - 127).exp2() if exponents else factors)

    def _block_sizes(self, shape: tuple[int, ...], scales: str) -> list[int]:
        """Along each axis. The last block of a configured size may be short."""
        grid = self._files.shapes[scales]
        configured = [*[0] * len(shape), *self._block_size][-len(shape) :]
        sizes = []
        for length, count, size in zip(shape, (*grid, *[1] * len(shape)), configured, strict=False):
            fits = size and -(-length // size) == count
            if len(grid) > len(shape) or not (fits or (count and length % count == 0)):
                raise ModelError(
                    f"{self.folder}: {scales} has shape {grid}, which does not tile a weight of shape {shape}. "
                    "Check that the weights and their config belong together."
                )
            sizes.append(size if fits else length // count)
        return sizes


def _scale_names(values: str) -> list[str]:
    if values.endswith("_blocks"):
        return [values.removesuffix("blocks") + "scales"]
    module = values.removesuffix(".weight")
    return [f"{values}_scale_inv", f"{values}_scale", f"{module}.scale", f"{module}.qscale_weight"]
