"""FP8 and MXFP4 weights against transformers' dequantisers and the formula."""

import pytest
import torch
from safetensors.torch import save_file

from swift_megatron.errors import ModelError
from swift_megatron.models.files.quantised import DequantisedFiles
from swift_megatron.models.files.tensor_files import TensorFiles
from swift_megatron.models.source import ModelSource
from tests.models.support import changed

BLOCKS = {"quant_method": "fp8", "weight_block_size": [4, 8]}


@pytest.fixture
def files(tmp_path):
    def write(tensors, config=BLOCKS):
        save_file(tensors, tmp_path / "model.safetensors")
        return DequantisedFiles(TensorFiles(tmp_path), config)

    torch.manual_seed(0)
    return write


def fp8(*shape):
    return (50 * torch.randn(shape)).to(torch.float8_e4m3fn)


def assert_reads(files, name, expected):
    assert files.shapes == {name: expected.shape}
    assert torch.equal(files.read(name), expected)
    block = tuple(slice(1, size - 1) if size > 2 else slice(1, 2) for size in expected.shape)
    for cut in (block, block[:1]):
        assert torch.equal(files.read(name, cut), expected[cut])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "grid", "packed"),
    [((12, 16), (3, 2), False), ((2, 12, 16), (2, 3, 2), False), ((12, 16), (), False), ((6, 32), (6, 2), True)],
    ids=["blocks", "stacked", "tensor", "fp4"],
)
def test_fp8_equals_transformers(files, shape, grid, packed):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    values = torch.randint(-128, 128, shape, dtype=torch.int8) if packed else fp8(*shape)
    scales = torch.rand(grid) + 0.5
    expected = Fp8Dequantize(None)._dequantize_one(values, scales)
    tensors = {"a.weight": values, "a.weight_scale_inv": scales, "a.activation_scale": torch.ones(())}
    assert_reads(files(tensors), "a.weight", expected)


def test_the_last_block_may_be_short(files):
    """As in DeepSeek-V3's kv_a_proj_with_mqa. Three equal blocks would also tile these nine rows."""
    values, scales = fp8(9, 12), torch.rand(3, 2)
    expected = values.float() * torch.kron(scales, torch.ones(4, 8))[:9, :12]
    assert_reads(files({"a.weight": values, "a.weight_scale_inv": scales}), "a.weight", expected)


def test_scales_may_be_powers_of_two(files):
    values, scales = fp8(8, 8), torch.tensor([[0.25], [8.0]])
    expected = values.float() * scales.repeat_interleave(4, 0)
    assert_reads(files({"a.weight": values, "a.scale": scales.to(torch.float8_e8m0fnu)}), "a.weight", expected)


@pytest.mark.slow
def test_mxfp4_equals_transformers(files):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 6, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 6, 2), dtype=torch.uint8)
    read = files({"e.down_proj_blocks": blocks, "e.down_proj_scales": scales}, {"quant_method": "mxfp4"})
    assert_reads(read, "e.down_proj", convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))


def test_missing_or_misshapen_scales_are_errors(files):
    with pytest.raises(ModelError, match="lacks the scales of the FP8 tensor a.weight"):
        files({"a.weight": fp8(8, 8)})
    with pytest.raises(ModelError, match=r"a.weight_scale_inv has shape \(3, 1\), which does not tile"):
        files({"a.weight": fp8(8, 8), "a.weight_scale_inv": torch.ones(3, 1)})


def test_a_quantised_model_without_a_dtype_trains_in_bf16(tiny_model, tmp_path):
    folder = changed(tiny_model(), tmp_path / "model", drop=["dtype"], quantization_config={"quant_method": "mxfp4"})
    assert ModelSource.outline(str(folder), "--model").architecture.dtype == "bfloat16"


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "compressed-tensors"])
def test_other_methods_are_refused_from_the_config_alone(method, tiny_model, tmp_path):
    folder = changed(tiny_model(), tmp_path / "model", quantization_config={"quant_method": method})
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=f"quant_method '{method}'"):
        ModelSource.find(str(folder), "--model")
