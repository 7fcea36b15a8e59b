"""Copies from the host that do not make it wait."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """From pinned memory a copy only joins the GPU's queue, so the next micro-batch is packed while this one runs."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if torch.device(device).type == "cuda" else tensor).to(device, non_blocking=True)
