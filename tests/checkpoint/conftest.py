import shutil

import pytest

from tests.checkpoint.support import SMALL, resumable, run


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model("llama", **SMALL)


@pytest.fixture(scope="session")
def sft(model, dataset):
    """`sft(folder, **flags)` is the command that `unbroken` and `stopped` ran."""
    return lambda folder, **flags: resumable("sft", model, dataset("sft", 20), folder, **{"save_steps": 2} | flags)


@pytest.fixture(scope="session")
def unbroken(sft, tmp_path_factory):
    """A finished run with checkpoints 2, 4 and 6."""
    return run(sft(tmp_path_factory.mktemp("unbroken")))


@pytest.fixture
def stopped(unbroken, tmp_path):
    """A private copy of it, as if killed while saving checkpoint 6."""
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "checkpoint-6").rename(folder / ".checkpoint-6.partial")
    return folder
