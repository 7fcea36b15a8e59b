"""Packs and caches tell images apart by their content."""

import numpy as np
import pytest
import torch

from swift_megatron.engine.batching.sharing import runs_of
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.reference_cache import ReferenceCache
from swift_megatron.models.vision.feature_cache import FeatureCache
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import Completion, Image, Routing, Sample
from tests.models.support import run
from tests.support.models import make_rows, write_rows
from tests.support.training import make_config
from tests.vision.support import Oracle, draw_image

TEXT = np.arange(20, dtype=np.int32)


def row(image_ids, routing=None):
    completion = Completion(TEXT[:3], np.ones(3, np.float32), routing=routing)
    return Sample(0, np.concatenate([TEXT, image_ids, TEXT]), (completion,))


def lengths(samples):
    return [segment.length for segment in runs_of(samples, share_prompts=True).segments if segment.length]


@pytest.mark.parametrize("colliding", [0, 1, 7])
def test_images_share_whole_or_not_at_all(colliding):
    first, second = Image(b"a", 8).ids, Image(b"b", 8).ids.copy()
    second[:colliding] = first[:colliding]
    assert lengths([row(first), row(second)]) == [20, 30, 30]
    assert sum(lengths([row(first), row(second), row(first)])) == 80


def test_copies_of_an_image_that_were_routed_apart_share_none_of_it():
    digests = np.zeros((2, 51), np.int32)
    digests[1, 24] = 1
    assert lengths([row(Image(b"a", 8).ids, Routing(each)) for each in digests]) == [20, 30, 30]


def test_the_feature_cache_drops_what_was_used_longest_ago():
    cache, images = FeatureCache(aligned=True, limit=8), [Image(bytes([each]), 1) for each in range(3)]
    for index, image in enumerate(images):
        cache.add(image, torch.tensor([float(index)]))
        assert cache[images[0]] == 0
    assert [image in cache for image in images] == [True, False, True]


@pytest.mark.medium
def test_the_same_text_with_other_images_shares_no_prefix_and_no_cached_reference(vision_model, tmp_path):
    (text,) = make_rows("dpo", 1)
    text["prompt"][0]["content"] = "<image>What is it?"
    rows = [text | {"images": [draw_image(tmp_path, seed, (40, 40))]} for seed in (0, 1)]
    flags = {"global_batch_size": 2, "micro_batch_size": 2, "train_iters": 1, "precompute_ref_log_probs": True}
    config = make_config("dpo", vision_model(), write_rows(tmp_path / "rows.jsonl", rows), **flags)
    first, second = (Setup.prepare(config, 1).data.train[index] for index in (0, 1))
    assert np.array_equal(first.prompt.clip(0), second.prompt.clip(0))
    assert len({ReferenceCache([StepBatch([[each]])], "", "").path for each in (first, second)}) == 2

    result = run(config)
    Oracle(vision_model()).assert_gives(result.steps[0], result.before)
    assert not np.allclose(*np.split(result.before, 2), atol=1e-3)
    # The policy starts as the reference, so a row that got the other's log-probs would move the loss.
    assert result.trace.lines[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)
