"""A reward that raises costs no finished step."""

import os

import pytest

from swift_megatron.errors import RunError
from tests.checkpoint.support import assert_same_checkpoint, log, names, resumable, run
from tests.support.ranks import run_ranks

PLUGIN = """
import os

from tests.support.rewards import low_ids


def flaky(trainer_state, **keywords):
    if trainer_state.global_step == 2 and os.environ["RANK"] == os.environ.get("FAILING_RANK"):
        raise ConnectionError("the grader is down")
    return low_ids(**keywords)
"""


def _outcome(config):
    from swift_megatron.training.run import run_training

    os.environ["FAILING_RANK"] = "1"
    with pytest.raises(RunError) as raised:
        run_training(config)
    del os.environ["FAILING_RANK"]
    return raised.value.exit_code, str(raised.value)


@pytest.mark.slow
def test_the_last_whole_step_is_saved_and_resumes_exactly(model, dataset, tmp_path):
    (plugin := tmp_path / "flaky.py").write_text(PLUGIN)
    flags = {"train_iters": 4, "save_steps": 100, "external_plugins": [str(plugin)], "reward_funcs": ["flaky"]}
    whole, broken = (resumable("grpo", model, dataset("grpo"), tmp_path / name, **flags) for name in ("whole", "run"))

    for status, message in run_ranks(2, _outcome, broken):
        assert status == 1 and "the grader is down" in message and "after step 2 of 4" in message
    assert names(tmp_path / "run") == ["checkpoint-2"]
    resumed, unbroken = run(broken, dp=2), run(whole, dp=2)
    assert_same_checkpoint(resumed / "checkpoint-4", unbroken / "checkpoint-4")
    assert log(resumed) == log(unbroken)
