"""Half precision stays near fp32, in one rank and in a layout."""

import math

import pytest

from tests.layouts.support import task_config, train_each
from tests.support.training import assert_same_tensors

slow, gpu = pytest.mark.slow, pytest.mark.gpu
# Sixteen times each format's epsilon, for the roundings along the path through four layers and back.
TOLERANCES = {"bfloat16": 16 * 2.0**-7, "float16": 16 * 2.0**-10}
SPLIT = {"tp": 2, "sp": True, "pp": 2}


@pytest.mark.parametrize(
    ("dtype", "family", "layout", "cuda"),
    [
        ("bfloat16", "qwen3", {}, False),
        pytest.param("float16", "qwen3", {}, False, marks=slow),
        pytest.param("bfloat16", "qwen2_moe", {"cp": 2, "ep": 2}, False, marks=slow),
        pytest.param("float16", "qwen2_moe", SPLIT, False, marks=slow),
        pytest.param("bfloat16", "qwen3", {"cp": 2, "use_distributed_optimizer": False}, False, marks=slow),
        *(
            pytest.param(dtype, family, {}, True, marks=[gpu, slow])
            for dtype in TOLERANCES
            for family in ("qwen3", "mistral", "gemma3_text")
        ),
        pytest.param("bfloat16", "qwen2_moe", {}, True, marks=[gpu, slow]),
    ],
    ids=str,
)
def test_half_precision_is_near_fp32(dtype, family, layout, cuda, tiny_model, dataset, on_one_rank):
    model, flags = tiny_model(family), {"micro_batch_size": 8}
    if family.endswith("moe"):
        # With every expert chosen, a rounding cannot send a token elsewhere.
        model, flags = tiny_model(family, num_experts_per_tok=4), flags | {"moe_z_loss_coeff": 0.1}
    tasks = ("sft", "dpo")
    traces = train_each(
        [task_config(task, model, dataset, torch_dtype=dtype, **flags, **layout) for task in tasks], cuda=cuda
    )
    for trace, exact in zip(
        traces, on_one_rank([task_config(task, model, dataset, **flags) for task in tasks]), strict=True
    ):
        assert_same_tensors(trace.gradients[0], exact.gradients[0], TOLERANCES[dtype])
        for line, exact_line in zip(trace.lines, exact.lines, strict=True):
            for key in ("loss", "grad_norm"):
                assert line[key] == pytest.approx(exact_line[key], rel=TOLERANCES[dtype])
    assert traces[1].lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
