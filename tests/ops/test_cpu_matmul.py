import pytest
import torch
import torch.nn.functional as F

from swift_megatron.parallel import cpu_matmul


@pytest.mark.parametrize("shape", [(0, 256), (1, 256), (16, 1, 256), (3, 5, 256), (100, 1, 256)])
@pytest.mark.parametrize("on_intel", [False, True])
@torch.no_grad()
def test_products_of_few_and_many_rows_match_float64(shape, on_intel, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_MKL_IS_TUNED", on_intel)
    torch.manual_seed(0)
    inputs, weight = torch.randn(shape), torch.randn(300, 256)
    product = cpu_matmul.matmul(inputs, weight.t())
    assert product.is_contiguous()
    torch.testing.assert_close(product.double(), inputs.double() @ weight.double().t(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cpu_without_half_precision_multiplies_in_fp32_and_rounds(dtype, monkeypatch):
    def results(dtype):
        inputs, weight, mask = (each.to(dtype).requires_grad_(each.dim() < 3) for each in operands)
        heads = F.linear(inputs, weight).view(1, 8, 2, 16).transpose(1, 2)
        output = F.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask)
        return output, *torch.autograd.grad(output.square().sum(), [inputs, weight])

    torch.manual_seed(0)
    operands = [torch.randn(shape).mul(0.4).to(dtype).float() for shape in ((8, 24), (32, 24), (1, 1, 8, 8))]
    monkeypatch.setattr(cpu_matmul, "has_fast_products", lambda dtype: False)
    with torch.profiler.profile(record_shapes=True) as profile, cpu_matmul.fast_products(torch.device("cpu"), dtype):
        widened = results(dtype)
    innermost = [event for event in profile.events() if event.name == "aten::mm" and event.input_dtypes[0] == "float"]
    assert len(innermost) == 3
    for got, expected in zip(widened, results(torch.float64), strict=True):
        assert got.dtype == dtype
        assert (got - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()
