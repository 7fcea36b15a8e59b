import pytest
import torch

from swift_megatron.parallel.cpu_matmul import matmul


@pytest.mark.parametrize("shape", [(0, 256), (1, 256), (16, 1, 256), (3, 5, 256), (100, 1, 256)])
@torch.no_grad()
def test_products_of_few_and_many_rows_match_float64(shape):
    torch.manual_seed(0)
    inputs, weight = torch.randn(shape), torch.randn(300, 256)
    product = matmul(inputs, weight.t())
    assert product.is_contiguous()
    torch.testing.assert_close(product.double(), inputs.double() @ weight.double().t(), rtol=1e-5, atol=1e-4)
