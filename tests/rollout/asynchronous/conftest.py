import pytest

from tests.checkpoint.support import SMALL, resumable
from tests.rollout.asynchronous.support import PLUGIN


@pytest.fixture
def configure(tiny_model, dataset, tmp_path):
    """`configure(folder, max_staleness, task, **flags)`: six steps of two prompts. None is the synchronous run."""

    def build(name, max_staleness, task="grpo", **flags):
        defaults = {"external_plugins": [PLUGIN], "reward_funcs": ["delayed"], "micro_batch_size": 4, "lr": 1e-2}
        defaults |= {"log_completions": True, "log_rollout_offpolicy_metrics": True}
        if max_staleness is not None:
            defaults |= {"async_generate": True, "max_staleness": max_staleness}
        return resumable(task, tiny_model("llama", **SMALL), dataset("grpo"), tmp_path / name, **defaults | flags)

    return build
