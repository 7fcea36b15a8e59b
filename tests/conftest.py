import functools
import os
from collections import Counter
from unittest.mock import patch

import pytest

from swift_megatron.config.plugin_flags import PLUGIN_FLAGS
from swift_megatron.config.tasks import BUILT_IN, TASKS
from swift_megatron.plugins import loader
from tests.support import cards

pytest.register_assert_rewrite(
    "tests.support.training", "tests.support.episodes", "tests.trainers.online.runs", "tests.cuda.support"
)


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    """Beside other workers' ranks, an oracle's threads would mostly spin while they wait for each other."""
    import torch

    torch.set_num_threads(1)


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


@pytest.fixture(scope="session")
def on_one_rank():
    """`on_one_rank(configs)` is a trace for each. None is trained twice."""
    from tests.layouts.support import train_each

    traces = {}

    def train(configs):
        if new := [config for config in configs if config.model_dump_json() not in traces]:
            traces.update(zip((config.model_dump_json() for config in new), train_each(new), strict=True))
        return [traces[config.model_dump_json()] for config in configs]

    return train


@pytest.fixture(autouse=True)
def _forget_registrations():
    """A config that needs a plugin loads it into this process."""
    loss_types = BUILT_IN["grpo"].loss_types
    before = list(loss_types)
    with patch.dict(TASKS), patch.dict(PLUGIN_FLAGS), patch.dict(loader._loaded):
        yield
    loss_types[:] = before


@pytest.fixture(autouse=True)
def _note_devices(request):
    cards.used.clear()
    yield
    assert request.node.get_closest_marker("gpu") or not cards.used, "Mark a test of the CUDA branch `gpu`."
    request.node.user_properties += [("cuda", device) for device in cards.used]


def pytest_terminal_summary(terminalreporter):
    passed = {report.nodeid for report in terminalreporter.stats.get("passed", ())}
    finished = [report for report in terminalreporter.stats.get("", ()) if report.when == "teardown"]
    ran = Counter(
        value for each in finished if each.nodeid in passed for key, value in each.user_properties if key == "cuda"
    )
    if ran:
        terminalreporter.write_line(f"CUDA branch: {ran['card']} tests on a card, {ran['emulator']} in the emulator")
