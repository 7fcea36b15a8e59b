"""Faster matmuls on a CPU."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_SMALLEST_WEIGHT, _FEW_ROWS, _ROWS_WORTH_TRANSPOSING = 1 << 16, 32, 160
# Of a weight's gradient, so that each block is added while it is in the cache.
_BLOCK_ROWS = 1024
_ONEDNN = torch.ops.mkldnn._linear_pointwise.default if torch.backends.mkldnn.is_available() else None


def _fewest_rows_for_mkl(cpu: Mapping[str, Any]) -> float:
    """Smaller matmuls go to oneDNN. Chosen by CPU, not by timing, so that a resumed run rounds as the first did."""
    if "Intel" in cpu.get("cpu_name", ""):
        return 0
    # On other makers' CPUs MKL is slow for few rows, and leaves AVX-512 unused.
    return math.inf if cpu.get("avx512_f") else 128


_MKL_FROM_ROWS = _fewest_rows_for_mkl(torch.cpu.get_capabilities()) if torch.backends.mkl.is_available() else math.inf


def _tuned_linear(left: Tensor, right: Tensor) -> Tensor:
    if _ONEDNN is None or min(left.shape[:-1].numel(), len(right)) >= _MKL_FROM_ROWS:
        return F.linear(left, right)
    # oneDNN reads a transposed second operand as it is, and falls back to a plain loop for other strides.
    return _ONEDNN(left.contiguous(), right if right.t().is_contiguous() else right.contiguous(), None, "none", [], "")


def _is_tunable(inputs: Tensor, weight: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.numel() > 0
        and weight.numel() >= _SMALLEST_WEIGHT
        and weight.is_contiguous()
    )


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`. Outside autograd an fp32 matmul takes the library and the operand order that suit it."""
    if not _is_tunable(inputs, weight):
        return F.linear(inputs, weight)
    *leading, width = inputs.shape
    if inputs.numel() > _FEW_ROWS * width:
        return _tuned_linear(inputs, weight)
    # The second operand is repacked first. For a few rows that outweighs the arithmetic, so swap them.
    return _transposed(_tuned_linear(weight, inputs.reshape(-1, width))).view(*leading, -1)


def matmul(inputs: Tensor, other: Tensor, **options: Tensor) -> Tensor:
    """`torch.matmul`, which Megatron calls with a transposed weight."""
    return torch.matmul(inputs, other, **options) if options or other.dim() != 2 else linear(inputs, other.t())


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """`grad @ weight`."""
    return _tuned_linear(grad, weight.t()) if _is_tunable(grad, weight) else torch.matmul(grad, weight)


def add_weight_gradient(total: Tensor, grad: Tensor, inputs: Tensor) -> None:
    """Add `grad.t() @ inputs` to `total`."""
    if not total.dtype == grad.dtype == torch.float32:
        total.add_(grad.t() @ inputs)
    elif not (_ROWS_WORTH_TRANSPOSING <= len(grad) < _MKL_FROM_ROWS and _is_tunable(grad, total)):
        total.addmm_(grad.t(), inputs)
    else:
        for block, columns in zip(total.split(_BLOCK_ROWS), grad.split(_BLOCK_ROWS, 1), strict=True):
            block.add_(_tuned_linear(_transposed(columns), inputs.t()))


def _transposed(matrix: Tensor) -> Tensor:
    """A third of the time of `.t().contiguous()`: a channel shuffle transposes strips that fit the cache."""
    rows, columns = matrix.shape
    width = columns if columns <= _FEW_ROWS else math.gcd(columns, 64)
    strips = matrix.unflatten(1, (-1, width)).transpose(0, 1).contiguous()
    channels_last = strips.view(len(strips), 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(channels_last, rows).reshape(columns, rows)


def has_fast_matmuls(dtype: torch.dtype) -> bool:
    """Whether torch has more than a plain loop or an emulation for this CPU and dtype."""
    if dtype == torch.float32:
        return True
    cpu = torch.cpu.get_capabilities()
    if cpu.get("avx512_f") and not cpu.get("avx512_bf16"):
        # oneDNN claims bf16 here, and runs it at a quarter of fp32's rate.
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return _ONEDNN is not None and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def fast_matmuls(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    """Where half precision would be up to a hundred times slower, multiply in fp32 and round, as hardware does."""
    return _WidenedMatmuls() if device.type == "cpu" and not has_fast_matmuls(dtype) else contextlib.nullcontext()


class _WidenedMatmuls(TorchDispatchMode):
    _OPERATORS = ("mm", "bmm", "addmm", "baddbmm", "_scaled_dot_product_flash_attention_for_cpu_backward")
    _WIDENED = frozenset(getattr(torch.ops.aten, name).default for name in _OPERATORS)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self._WIDENED or args[0].dtype.itemsize != 2:
            return func(*args, **(kwargs or {}))
        wide_args, wide_kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs or {}))
        return tree_map_only(Tensor, lambda result: result.to(args[0].dtype), func(*wide_args, **wide_kwargs))
