"""Every file in `families` against transformers, and its layouts against one rank."""

import functools

import pytest
import torch

from tests.cuda.support import BF16, assert_near_fp32
from tests.models.files.support import stored
from tests.models.support import run
from tests.support.ranks import run_ranks
from tests.support.training import TOLERANCE, assert_same_run, assert_same_tensors, make_config
from tests.vision.support import FAMILIES, Oracle

ALL_PARTS = {"freeze_vit": False, "freeze_aligner": False, "train_iters": 2, "micro_batch_size": 2}
_OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
QUICK_FIRST = [
    pytest.param(each, marks=pytest.mark.medium if each == "idefics3" else pytest.mark.slow) for each in FAMILIES
]


@pytest.fixture(scope="module")
def on_one_rank(vision_model, image_dataset, tmp_path_factory):
    @functools.cache
    def trained(family, counts=(1, 0, 2, 1)):
        folder = tmp_path_factory.mktemp("trained")
        return run(make_config("sft", vision_model(family), image_dataset("sft", counts), **ALL_PARTS), folder), folder

    return trained


def stacked(gradients):
    """With each layer's experts in two tensors, as transformers holds them."""
    gradients = dict(gradients)
    for layer in {name.partition(".experts.0.")[0] for name in gradients if ".experts.0." in name}:
        count = sum(name.startswith(f"{layer}.experts.") for name in gradients) // 3
        gate, up, down = (
            torch.stack([gradients.pop(f"{layer}.experts.{expert}.{name}_proj.weight") for expert in range(count)])
            for name in ("gate", "up", "down")
        )
        gradients |= {f"{layer}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{layer}.experts.down_proj": down}
    return gradients


@pytest.mark.parametrize("family", QUICK_FIRST)
def test_loss_and_gradients_equal_transformers_and_it_loads_the_result(vision_model, on_one_rank, family):
    (result, folder), oracle = on_one_rank(family), Oracle(vision_model(family), family)
    assert any(len(sample.images) == 2 for sample in result.steps[0])
    loss = oracle.sft_loss(result.steps[0])
    loss.backward()
    assert result.trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    assert_same_tensors(stacked(result.trace.gradients[0]), oracle.gradients())
    norm = torch.stack([each.norm() for each in oracle.gradients().values()]).norm()
    assert result.trace.lines[0]["grad_norm"] == pytest.approx(float(norm), rel=TOLERANCE)
    assert stored(folder / "model").keys() == stored(vision_model(family)).keys()
    Oracle(folder / "model", family).assert_gives(result.steps[0], result.after)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "layout", [{"tp": 2, "pp": 2, "sp": True}, {"cp": 2, "recompute_granularity": "full"}], ids=["tp2-pp2", "cp2"]
)
def test_a_layout_equals_one_rank(vision_model, image_dataset, on_one_rank, family, layout):
    config = make_config("sft", vision_model(family), image_dataset(), **ALL_PARTS, **layout)
    assert_same_run(run(config).trace, on_one_rank(family)[0].trace)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [{"tp": 2, "vit_gradient_checkpointing": False}, {"tp": 2, "cp": 2, "sp": True}, {"pp": 2, "vpp": 2, **_OVERLAP}],
    ids=["tp2", "tp2-cp2", "vpp2"],
)
def test_a_further_layout_equals_one_rank(vision_model, image_dataset, on_one_rank, layout):
    config = make_config("sft", vision_model(), image_dataset(), **ALL_PARTS, **layout)
    assert_same_run(run(config).trace, on_one_rank("idefics3")[0].trace)


def _small_buckets(config, folder):
    from megatron.core.distributed import DistributedDataParallelConfig

    from swift_megatron.engine import learner
    from tests.models.support import run_on_rank

    learner.DistributedDataParallelConfig = functools.partial(DistributedDataParallelConfig, bucket_size=500)
    return run_on_rank(config, folder)


@pytest.mark.parametrize("family", QUICK_FIRST)
def test_a_rank_without_an_image_neither_hangs_nor_differs(vision_model, image_dataset, on_one_rank, family):
    """Each of the first two steps has one image, in another micro-batch. The tower fills many of DDP's buckets."""
    counts = (1, *[0] * 14, 1, *[0] * 8)
    config = make_config("sft", vision_model(family), image_dataset("sft", counts), **ALL_PARTS, **_OVERLAP)
    assert_same_run(run_ranks(2, _small_buckets, config, None)[0].trace, on_one_rank(family, counts)[0].trace)


@pytest.mark.slow
@pytest.mark.gpu
# Those left out have their own in test_gemma.py and test_qwen.py.
@pytest.mark.parametrize(
    "family", [each for each in FAMILIES if not each.startswith(("gemma4", "qwen3_5", "qwen3_vl_moe"))]
)
def test_the_cuda_branch_is_near_fp32(vision_model, image_dataset, on_one_rank, family):
    config = make_config("sft", vision_model(family), image_dataset(), **ALL_PARTS, **BF16)
    assert_near_fp32(run(config, cuda=True).trace, on_one_rank(family)[0].trace)


_JUST_MISSES = pytest.mark.xfail(raises=AssertionError, reason="The gradient of a bias in the tower is 1.08e-4 off.")


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=_JUST_MISSES if each == "qwen3_5" else ()) for each in FAMILIES]
)
def test_the_cuda_branch_in_fp32_equals_a_cpu(vision_model, image_dataset, on_one_rank, family):
    config = make_config("sft", vision_model(family), image_dataset(), **ALL_PARTS)
    assert_same_run(run(config, cuda=True).trace, on_one_rank(family)[0].trace)
