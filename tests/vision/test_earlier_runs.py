"""A run that was saved by a version without images, which dropped the rows that had any."""

import json

import pytest

from swift_megatron.models.files.manifest import Manifest, list_files
from swift_megatron.tasks import setup
from tests.checkpoint import support as checkpoints
from tests.support.ranks import run_ranks
from tests.vision.support import image_rows

pytestmark = pytest.mark.slow


def _run_without_images(config):
    attach, setup.attach_image_processor = setup.attach_image_processor, lambda *_: None
    try:
        checkpoints.run_on_rank(config, stop_after=1)
    finally:
        setup.attach_image_processor = attach


def test_it_resumes_on_its_own_rows_again_and_again(vision_model, tmp_path):
    rows = image_rows(tmp_path, "sft", counts=(1, *[0] * 23))
    config = checkpoints.resumable("sft", vision_model(num_hidden_layers=1), rows, tmp_path / "run", train_iters=3)
    run_ranks(1, _run_without_images, config)
    state = checkpoints.state(first := tmp_path / "run/checkpoint-1")
    del state["origin"]["reads_images"]
    (first / "run_state.json").write_text(json.dumps(state))
    Manifest(first, Manifest.read(first).files | list_files(first, [first / "run_state.json"])).write()

    checkpoints.run(config, stop_after=2)
    origin = checkpoints.state(checkpoints.run(config) / "checkpoint-3")["origin"]
    assert origin["data"] == state["origin"]["data"] != setup.Setup.prepare(config, 1).data.fingerprint
