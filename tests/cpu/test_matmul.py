import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from swift_megatron.cpu import matmul as cpu_matmul


@pytest.mark.parametrize("shape", [(0, 256), (1, 256), (16, 1, 256), (3, 5, 256), (100, 1, 256)])
@pytest.mark.parametrize("mkl_from_rows", [0, math.inf])
@torch.no_grad()
def test_products_of_few_and_many_rows_match_float64(shape, mkl_from_rows, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_MKL_FROM_ROWS", mkl_from_rows)
    torch.manual_seed(0)
    inputs, weight = torch.randn(shape), torch.randn(300, 256)
    product = cpu_matmul.matmul(inputs, weight.t())
    assert product.is_contiguous()
    torch.testing.assert_close(product.double(), inputs.double() @ weight.double().t(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("rows", "outputs"), [(0, 256), (7, 256), (161, 320), (200, 1025), (173, 2111)])
@pytest.mark.parametrize("mkl_from_rows", [0, math.inf])
@torch.no_grad()
def test_the_products_of_backward_match_float64(rows, outputs, mkl_from_rows, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_MKL_FROM_ROWS", mkl_from_rows)
    torch.manual_seed(0)
    inputs, weight = torch.randn(rows, 260)[:, :256], torch.randn(outputs, 256)
    grad, total = torch.randn(rows, outputs), torch.randn(outputs, 256)
    expected = total.double() + grad.double().t() @ inputs.double()
    cpu_matmul.add_weight_gradient(total, grad, inputs)
    torch.testing.assert_close(total.double(), expected, rtol=1e-5, atol=1e-4)
    product = cpu_matmul.input_gradient(grad[:, None], weight)[:, 0]
    torch.testing.assert_close(product.double(), grad.double() @ weight.double(), rtol=1e-5, atol=1e-3)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("name", "avx512", "rows", "onednn_products"),
    [
        ("Intel Xeon", True, 16, 0),
        ("Intel Core i5", False, 200, 0),
        ("AMD EPYC", False, 16, 2),
        ("AMD EPYC", False, 200, 0),
        ("AMD EPYC", True, 16, 2),
        ("AMD EPYC", True, 200, 3),
    ],
)
@torch.no_grad()
def test_each_kind_of_cpu_gets_the_library_that_is_faster_on_it(name, avx512, rows, onednn_products, monkeypatch):
    fewest = cpu_matmul._fewest_rows_for_mkl({"cpu_name": name, "avx512_f": avx512})
    monkeypatch.setattr(cpu_matmul, "_MKL_FROM_ROWS", fewest)
    inputs, weight = torch.ones(rows, 1, 256), torch.ones(256, 256)
    with mock.patch.object(cpu_matmul, "_ONEDNN", wraps=cpu_matmul._ONEDNN) as onednn:
        cpu_matmul.linear(inputs, weight)
        cpu_matmul.input_gradient(inputs, weight)
        cpu_matmul.add_weight_gradient(weight, inputs[:, 0], inputs[:, 0])
    assert onednn.call_count == onednn_products


_MANY_SHAPES = """
import psutil, torch
from swift_megatron.cpu import allocator
from swift_megatron.cpu import matmul as cpu_matmul
allocator.claim_process()
allocator.keep_few_kernels()
cpu_matmul._MKL_FROM_ROWS = float("inf")
inputs, weight, sizes = torch.ones(400, 576), torch.ones(576, 576), []
with torch.no_grad():
    for rows in range(400, 40, -1):
        cpu_matmul.linear(inputs[:rows], weight)
        sizes.append(psutil.Process().memory_info().rss)
print((sizes[-1] - sizes[60]) >> 20)
"""


@pytest.mark.slow
def test_packs_of_ever_new_lengths_do_not_fill_the_memory():
    # A model that another test built in this process has set the two limits already.
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    assert int(subprocess.check_output([sys.executable, "-c", _MANY_SHAPES], env=environment)) < 40


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("instructions", [True, False])
def test_bf16_that_onednn_only_emulates_is_not_taken(instructions, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": instructions})
    assert cpu_matmul.has_fast_matmuls(torch.bfloat16) == instructions


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cpu_without_half_precision_multiplies_in_fp32_and_rounds(dtype, monkeypatch):
    def results(dtype):
        inputs, weight, mask = (each.to(dtype).requires_grad_(each.dim() < 3) for each in operands)
        heads = F.linear(inputs, weight).view(1, 8, 2, 16).transpose(1, 2)
        output = F.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask)
        return output, *torch.autograd.grad(output.square().sum(), [inputs, weight])

    torch.manual_seed(0)
    operands = [torch.randn(shape).mul(0.4).to(dtype).float() for shape in ((8, 24), (32, 24), (1, 1, 8, 8))]
    monkeypatch.setattr(cpu_matmul, "has_fast_matmuls", lambda dtype: False)
    with torch.profiler.profile(record_shapes=True) as profile, cpu_matmul.fast_matmuls(torch.device("cpu"), dtype):
        widened = results(dtype)
    innermost = [event for event in profile.events() if event.name == "aten::mm" and event.input_dtypes[0] == "float"]
    assert len(innermost) == 3
    for got, expected in zip(widened, results(torch.float64), strict=True):
        assert got.dtype == dtype
        assert (got - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()
