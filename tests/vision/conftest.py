import functools

import pytest


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """`vision_model(family, seed, **text_config)` is the folder of a small random vision-language model."""

    @functools.cache
    def build(family="idefics3", seed=0, **options):
        from tests.vision.support import tiny_vision_model

        return tiny_vision_model(tmp_path_factory.mktemp(family), family, seed, **options)

    return build


@pytest.fixture(scope="session")
def image_dataset(tmp_path_factory):
    """`image_dataset(task, counts)` is a file of `image_rows`."""

    @functools.cache
    def build(task="sft", counts=(1, 0, 2, 1)):
        from tests.vision.support import image_rows

        return image_rows(tmp_path_factory.mktemp("images"), task, counts)

    return build
