import pytest

from tests.layouts.support import train_each


@pytest.fixture(scope="session")
def on_one_rank():
    """`on_one_rank(configs)` is a trace for each. None is trained twice."""
    traces = {}

    def train(configs):
        if new := [config for config in configs if config.model_dump_json() not in traces]:
            traces.update(zip((config.model_dump_json() for config in new), train_each(new), strict=True))
        return [traces[config.model_dump_json()] for config in configs]

    return train
