import pytest

from tests.support.training import make_config
from tests.trainers.gkd.runs import TEACHER

SGD = {"optimizer": "sgd", "sgd_momentum": 0.0, "lr": 0.1, "clip_grad": 0.0, "weight_decay": 0.0}


@pytest.fixture
def gkd(tiny_model, dataset):
    """`gkd(**flags)` is a config of three steps of plain SGD, with a teacher of another shape."""

    def build(model=None, rows=None, **flags):
        defaults = SGD | {"teacher_model": str(tiny_model("qwen3", 1, **TEACHER)), "micro_batch_size": 2}
        return make_config("gkd", model or tiny_model(), rows or dataset("gkd"), **defaults | flags)

    return build
