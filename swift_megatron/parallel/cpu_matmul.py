"""A faster product of activations and a linear layer's weight on a CPU."""

import torch
from torch import Tensor

_SMALLEST_WEIGHT, _FEW_ROWS = 1 << 16, 32


def matmul(inputs: Tensor, other: Tensor, **options: Tensor) -> Tensor:
    """`torch.matmul`. An fp32 product with a transposed weight goes through oneDNN, which threads it better."""
    if (
        options
        or torch.is_grad_enabled()
        or not (inputs.is_cpu and inputs.dtype == other.dtype == torch.float32 and inputs.numel())
        or not (other.dim() == 2 and other.t().is_contiguous() and other.numel() >= _SMALLEST_WEIGHT)
        or not torch.backends.mkldnn.is_available()
    ):
        return torch.matmul(inputs, other, **options)
    rows, weight = inputs.reshape(-1, len(other)).contiguous(), other.t()
    linear = torch.ops.mkldnn._linear_pointwise
    if len(rows) > _FEW_ROWS:
        return linear(rows.view(inputs.shape), weight, None, "none", [], "")
    # The second operand is repacked first. For a few rows that outweighs the arithmetic, so swap them.
    product = linear(weight, rows, None, "none", [], "").t()
    return inputs.new_empty(*inputs.shape[:-1], len(weight)).copy_(product.view(*inputs.shape[:-1], -1))
