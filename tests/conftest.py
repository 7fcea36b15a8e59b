import functools
import os

import pytest

pytest.register_assert_rewrite("tests.support.training")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["SWIFT_MEGATRON_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family, seed, **config)` is the folder of a small random model."""

    @functools.cache
    def build(family="llama", seed=0, **options):
        from tests.support.models import save_tiny_model

        return save_tiny_model(tmp_path_factory.mktemp(family), family, seed, **options)

    return build


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """`dataset(task, count, seed)` is a file of `make_rows`."""

    @functools.cache
    def build(task, count=24, seed=0):
        from tests.support.models import make_rows, write_rows

        return write_rows(tmp_path_factory.mktemp("rows") / f"{task}.jsonl", make_rows(task, count, seed))

    return build


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")
