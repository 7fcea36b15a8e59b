"""How far one run is from another, and how far it may be."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from swift_megatron.models.files.tensor_files import TensorFiles


@dataclass(frozen=True)
class Tolerance:
    """Attributes:
    values: For log-probs, a scalar head's values and losses.
    gradients: For each gradient tensor, the gradient's norm and each tensor's update.
    floor: A gradient smaller than this share of the model's largest is mostly rounding, and is held to that share.
    """

    values: float
    gradients: float
    floor: float


TOLERANCES = {
    torch.float32: Tolerance(values=1e-4, gradients=1e-3, floor=1e-3),
    torch.float16: Tolerance(values=1e-2, gradients=5e-2, floor=1e-2),
    torch.bfloat16: Tolerance(values=5e-2, gradients=2.5e-1, floor=1e-2),
}

_FORWARD_ORDER = (
    "input_layernorm",
    "[qkv]_proj",
    "[qk]_norm",
    "o_proj",
    "post_attention",
    r"\.gate\.|gate_proj|up_proj|w[13]",
    "",
)


@dataclass(frozen=True)
class Difference:
    """One quantity at one step, between the requested layout and the run `against`.

    Attributes:
        errors: The relative error of each tensor, in the order of the backward pass. A lone value has the name "".
    """

    step: int
    quantity: str
    against: str
    errors: dict[str, float]
    limit: float

    @property
    def failures(self) -> dict[str, float]:
        return {name: error for name, error in self.errors.items() if not error <= self.limit}

    @property
    def worst(self) -> tuple[str, float]:
        return max(self.errors.items(), key=lambda item: math.inf if math.isnan(item[1]) else item[1])


def relative(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def gradient_errors(recorded: TensorFiles, own: Iterable[tuple[str, Tensor]], floor: float) -> dict[str, float]:
    """Each tensor's error against its own norm. A tensor that only one side trains is infinitely wrong."""
    norms = dict.fromkeys(recorded.shapes, (math.inf, 0.0))
    for name, gradient in own:
        norms[name] = norm(recorded.read(name) - gradient.cpu()) if name in norms else math.inf, norm(gradient)
    least = floor * max(size for _, size in norms.values())
    return _backwards({name: relative(error, max(size, least)) for name, (error, size) in norms.items()})


def update_errors(before: TensorFiles, after: TensorFiles, own: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
    """Each tensor's error against the size of its update, leaving out the last bit of each stored weight."""
    errors = {}
    for name, weight in own:
        recorded = after.read(name).float()
        last_bit = torch.finfo(weight.dtype).eps * recorded.abs()
        excess = (recorded - weight.cpu()).abs_().sub_(last_bit).clamp_(min=0)
        errors[name] = relative(norm(excess), norm(recorded - before.read(name)))
    return _backwards(errors)


def _backwards(errors: dict[str, float]) -> dict[str, float]:
    """A wrong gradient spreads towards the embedding, so the first one in this order is nearest to the fault."""

    def place(name: str) -> tuple[float, int, str]:
        if layer := re.search(r"\.(\d+)\.", name):
            return int(layer[1]), next(at for at, part in enumerate(_FORWARD_ORDER) if re.search(part, name)), name
        return -1 if re.search("embed|wte|wpe", name) else math.inf, "norm" not in name, name

    return {name: errors[name] for name in sorted(errors, key=place, reverse=True)}
