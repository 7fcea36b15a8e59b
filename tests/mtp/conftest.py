import functools

import pytest

from tests.mtp.oracle import publish


@pytest.fixture(scope="session")
def published(tiny_model, tmp_path_factory):
    @functools.cache
    def build(family, count=1, fused=False, **options):
        return publish(tiny_model(family, **options), tmp_path_factory.mktemp("mtp") / family, count, fused)

    return build
