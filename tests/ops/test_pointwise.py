import pytest
import torch

from swift_megatron.ops import logprobs, pointwise
from tests.support.ranks import run_ranks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_matches(function, formula, inputs):
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = function(*[tensor.requires_grad_() for tensor in inputs]), formula(*exact)
    direction = torch.randn_like(actual)
    results = [actual, *torch.autograd.grad(actual, inputs, direction)]
    for result, wanted in zip(
        results, [expected, *torch.autograd.grad(expected, exact, direction.double())], strict=True
    ):
        torch.testing.assert_close(result.double(), wanted, rtol=1e-5, atol=1e-5)


def compare_rms_norm(device):
    torch.manual_seed(0)
    assert_matches(
        lambda hidden, weight: pointwise.rms_norm(hidden, weight, 0.1),
        lambda hidden, weight: torch.rms_norm(hidden, (16,), weight, 0.1),
        [torch.randn(7, 3, 16, device=device), torch.randn(16, device=device)],
    )


def compare_gating(device):
    torch.manual_seed(0)
    for gelu, factor in (
        (False, torch.sigmoid),
        (True, lambda x: (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
    ):
        assert_matches(
            lambda inputs, gelu=gelu: pointwise.gate(inputs, gelu),
            lambda inputs, factor=factor: inputs[..., :8] * factor(inputs[..., :8]) * inputs[..., 8:],
            [2 * torch.randn(7, 1, 16, device=device)],
        )


def compare_rotation(device):
    torch.manual_seed(0)
    positions, frequencies = torch.arange(7, device=device), torch.rand(8, device=device)

    def formula(heads):
        turned = torch.complex(*heads.chunk(2, -1)) * 1.5 * (1j * positions[:, None, None] * frequencies.double()).exp()
        return torch.cat([turned.real, turned.imag], -1)

    tables = pointwise.rotary_tables(positions, frequencies, 1.5)
    assert_matches(lambda heads: pointwise.rotate(heads, tables), formula, [torch.randn(7, 3, 16, device=device)])


@pytest.mark.parametrize("device", DEVICES)
def test_rms_norm_matches_torch(device):
    run_ranks(1, compare_rms_norm, device, cuda=device == "cuda")


@pytest.mark.parametrize("device", DEVICES)
def test_swiglu_and_geglu_follow_their_formulas(device):
    run_ranks(1, compare_gating, device, cuda=device == "cuda")


@pytest.mark.parametrize("device", DEVICES)
def test_rotation_is_a_complex_product(device):
    run_ranks(1, compare_rotation, device, cuda=device == "cuda")


def test_the_norms_backward_for_cuda_equals_that_for_a_cpu():
    torch.manual_seed(0)
    operands = *torch.randn(2, 7, 3, 16), torch.randn(16), torch.rand(7, 3, 1)
    torch.testing.assert_close(pointwise._norm_backward(*operands), pointwise.on_cpu.norm_backward(*operands))


@pytest.mark.slow
def test_the_kernels_that_cuda_compiles_trace_whole():
    hidden, weight, tables = torch.randn(7, 3, 16), torch.randn(16), torch.randn(2, 7, 1, 16)
    logits, columns = torch.randn(7, 20).bfloat16(), torch.arange(-2, 26, 4)
    for kernel, arguments in (
        (pointwise._norm_forward, (hidden, weight, 0.1)),
        (pointwise._norm_backward, (hidden.flip(0), hidden, weight, torch.rand(7, 3, 1))),
        (pointwise._gate_forward, (hidden, True)),
        *((pointwise._gate_backward, (hidden[..., :8].flip(0), hidden, gelu)) for gelu in (False, True)),
        (pointwise._turn, (hidden, tables, -1)),
        (logprobs.block_statistics, (logits, columns, 0.5, 3.0, True)),
        (logprobs.block_gradient, (logits, columns, 0.5, 3.0, torch.rand(3, 7), *torch.randn(2, 7))),
        (logprobs.block_gradient, (logits, columns, 1.0, None, torch.rand(2, 7), torch.randn(7), None)),
    ):
        traced = torch.compile(kernel.__wrapped__, dynamic=True, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(traced(*arguments), kernel(*arguments))
