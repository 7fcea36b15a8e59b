import pytest

from tests.support.training import make_config
from tests.verify.support import assert_agrees, run_verify
from tests.vision import plugin
from tests.vision.support import FAMILIES, image_rows, tiny_vision_model

TRAINED = {"freeze_vit": False, "freeze_aligner": False}
EPISODES = {"external_plugins": [plugin.__file__], "tools": ["look"], "reward_funcs": ["low_share"]}
slow = pytest.mark.slow

# The trainer's tower sees every picture upside down.
FAULT = """
from swift_megatron.data.images.processor import ImageProcessor
exact = ImageProcessor.pixels
ImageProcessor.pixels = lambda *args: (pixels := exact(*args)) | {"pixel_values": pixels["pixel_values"].flip(-2)}
"""


def verdict_of(folder, task, family="idefics3", **flags):
    model = tiny_vision_model(folder / "model", family, max_position_embeddings=4096)
    return run_verify(make_config(task, model, image_rows(folder, task), global_batch_size=4, **flags))


@pytest.mark.medium
@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("dpo", TRAINED),
        pytest.param("sft", TRAINED | {"tuner_type": "lora", "tp": 2}, marks=slow),
        pytest.param("grpo", {"num_generations": 2}, marks=slow),
        pytest.param("kto", {}, marks=slow),
        pytest.param("grpo", EPISODES, marks=slow),
    ],
)
def test_runs_with_images_agree(task, flags, tmp_path):
    verdict = verdict_of(tmp_path, task, **flags)
    assert_agrees(verdict)
    names = [name for each in verdict.differences if each.quantity == "gradients" for name in each.errors]
    assert any("vision_model" in name for name in names) == ("freeze_vit" in flags)


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees(family, tmp_path):
    assert_agrees(verdict_of(tmp_path, "sft", family, **TRAINED))


@slow
def test_wrong_pixels_fail(tmp_path):
    (tmp_path / "fault.py").write_text(FAULT)
    assert not verdict_of(tmp_path, "sft", external_plugins=[str(tmp_path / "fault.py")]).passed
