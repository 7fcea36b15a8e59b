"""The Newton-Schulz iteration, which drives a matrix's singular values towards 1.

Megatron takes it from NVIDIA's emerging-optimizers, which needs Python 3.12. torch's own has one polynomial, works only
in bf16 and takes no batch. The tests compare this one with both.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from swift_megatron.cpu.matmul import fast_matmuls

_JORDAN = 3.4445, -4.7750, 2.0315
# (a, b, c) of each step, which maps a singular value s to a s + b s^3 + c s^5.
_COEFFICIENTS = {
    "simple": [_JORDAN],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
    "cans": [
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ],
    "aol": [
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ],
    "deepseekv4": [_JORDAN] * 8 + [(2.0, -1.5, 0.5)] * 2,
}
# Given more steps than they list, these start again. The others repeat their last.
_CYCLIC = ("quintic", "aol")


def orthogonalise(matrices: Tensor, coefficient_type: str, steps: int, precision: str) -> Tensor:
    """Takes a stack of fp32 matrices, which it may overwrite. The result is bf16 at the precision "medium"."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.div_(torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7))
    x = x.bfloat16() if precision == "medium" else x
    listed = _COEFFICIENTS[coefficient_type]
    with _tf32() if precision == "high" and x.is_cuda else fast_matmuls(x.device, x.dtype):
        for step in range(steps):
            a, b, c = listed[step % len(listed) if coefficient_type in _CYCLIC else min(step, len(listed) - 1)]
            # The Gram matrix of the shorter side is the smaller.
            gram = torch.bmm(x.mT, x) if tall else torch.bmm(x, x.mT)
            polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def scale_factor(rows: int, columns: int, mode: str) -> float:
    squares = {
        "spectral": max(rows, columns),
        "unit_rms_norm": rows / columns,
        "shape_scaling": max(1, rows / columns),
    }
    return math.sqrt(squares[mode])


@contextlib.contextmanager
def _tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
