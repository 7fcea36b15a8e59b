"""What Gemma has beyond the other families: two-way attention, an audio tower, and older tensor names."""

import pytest
import torch

from tests.cuda.support import BF16, BF16_TOLERANCE
from tests.models.files.support import republished, stored
from tests.models.support import run
from tests.support.training import assert_same_run, assert_same_tensors, make_config, train
from tests.vision.support import Oracle

pytestmark = pytest.mark.slow
ALL_PARTS = {"freeze_vit": False, "freeze_aligner": False, "train_iters": 1, "micro_batch_size": 2}
# The small Gemma 4 then has two-way layers that read another layer's keys.
TWO_WAY = {"use_bidirectional_attention": "vision"}


@pytest.mark.parametrize(
    ("family", "options", "layout"),
    [
        ("gemma3", {}, {"cp": 2, "cp_comm_type": "a2a"}),
        ("gemma4", TWO_WAY, {"cp": 2}),
        ("gemma4_moe", {}, {"ep": 2}),
        # No sequence fills this window, and the full layers must stay causal all the same.
        ("gemma4_moe", {"sliding_window": 500}, {"tp": 2, "sp": True}),
    ],
    ids=["gemma3-a2a", "gemma4-cp2", "moe-ep2", "moe-wide-window"],
)
def test_pairs_behind_a_shared_image_see_it_both_ways(vision_model, image_dataset, family, options, layout):
    model = vision_model(family, **options)
    result = run(make_config("dpo", model, image_dataset("dpo"), **ALL_PARTS))
    oracle = Oracle(model, family)
    oracle.assert_gives(result.steps[0], result.before)
    oracle._extra_inputs = lambda config, ids: {}
    # Without token types transformers attends causally.
    with pytest.raises(AssertionError):
        oracle.assert_gives(result.steps[0], result.before)
    assert_same_run(run(make_config("dpo", model, image_dataset("dpo"), **ALL_PARTS, **layout)).trace, result.trace)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe"])
def test_gemma_4s_cuda_branch_equals_the_cpu(vision_model, image_dataset, family):
    """Gradients are compared in fp32. In bf16, transformers' own are a tenth off on these random models."""
    config = make_config("sft", vision_model(family), image_dataset(), **ALL_PARTS)
    exact = train(config)
    assert_same_tensors(train(config, cuda=True).gradients[0], exact.gradients[0])
    halved = train(config.replace(**BF16), cuda=True)
    for key in ("loss", "grad_norm"):
        assert halved.lines[0][key] == pytest.approx(exact.lines[0][key], rel=BF16_TOLERANCE), key


def test_the_audio_tower_and_the_buffers_are_saved_as_they_came(vision_model, image_dataset, tmp_path):
    model = vision_model("gemma4")
    run(make_config("sft", model, image_dataset(), **ALL_PARTS), tmp_path)
    before, after = stored(model), stored(tmp_path / "model")
    kept = {name for name in before if "audio" in name or name.endswith(("_min", "_max", "layer_scalar"))}
    assert any("audio_tower" in name for name in kept) and any("vision_tower" in name for name in kept)
    assert {name for name in before if torch.equal(before[name], after[name])} == kept


def test_gemma_3_is_read_and_saved_under_its_published_names(vision_model, image_dataset, tmp_path):
    source = vision_model("gemma3")
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in stored(source).items()
    }
    model = republished(source, tmp_path / "published", tensors)
    result = run(make_config("sft", model, image_dataset(), **ALL_PARTS), tmp_path)
    Oracle(source, "gemma3").assert_gives(result.steps[0], result.before)
    assert stored(tmp_path / "model").keys() == tensors.keys()
    Oracle(tmp_path / "model", "gemma3").assert_gives(result.steps[0], result.after)
