"""What the CUDA branch is held to: fp32 on one CPU rank, tensor by tensor."""

import pytest

from tests.support.training import assert_same_tensors

# Eight times bf16's epsilon, for the roundings on the way through four layers and back.
BF16_TOLERANCE = 8 * 2.0**-7
BF16 = {"torch_dtype": "bfloat16"}


def assert_near_fp32(trace, exact, tolerance=BF16_TOLERANCE):
    """Gradients are compared at the first step, where the weights are equal. The log shows the later ones."""
    assert_same_tensors(trace.gradients[0], exact.gradients[0], tolerance)
    for line, exact_line in zip(trace.lines, exact.lines, strict=True):
        for key in ("loss", "grad_norm"):
            assert line[key] == pytest.approx(exact_line[key], rel=tolerance), key
