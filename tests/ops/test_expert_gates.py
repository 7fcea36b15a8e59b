"""The experts' gates against autograd on their formulas."""

import pytest
import torch
import torch.nn.functional as F

from swift_megatron.ops.expert_gates import weighted_clamped_swiglu, weighted_geglu


def clamped(gates, ups):
    gates = gates.clamp(max=0.8)
    return gates * torch.sigmoid(1.7 * gates) * (ups.clamp(-0.8, 0.8) + 1)


@pytest.mark.parametrize(
    ("ours", "formula"),
    [
        (weighted_geglu, lambda gates, ups: F.gelu(gates, approximate="tanh") * ups),
        (lambda inputs, probs: weighted_clamped_swiglu(inputs, probs, 1.7, 0.8), clamped),
    ],
    ids=["gelu", "clamped"],
)
def test_values_and_gradients(ours, formula):
    torch.manual_seed(0)
    leaves = torch.randn(9, 12, requires_grad=True), torch.rand(9, 1, requires_grad=True)
    got, expected, grad = ours(*leaves), formula(*leaves[0].chunk(2, -1)) * leaves[1], torch.randn(9, 6)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, leaves, grad), torch.autograd.grad(expected, leaves, grad))
    assert ours(leaves[0].bfloat16(), leaves[1]).dtype == torch.bfloat16
