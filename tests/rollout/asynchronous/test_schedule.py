"""Which weights sample which prompts follows from the step alone."""

import json

import pytest

from tests.checkpoint.support import assert_identical, assert_same_checkpoint, hf_tensors, log
from tests.rollout.asynchronous.support import MULTI_TURN, last, logged, run, trained_prompts
from tests.support.training import assert_same_tensors

medium, slow = pytest.mark.medium, pytest.mark.slow
DROPOUT = {"tuner_type": "lora"}
DYNAMIC = {"dynamic_sample": True, "reward_funcs": ["often_flat"]}
PPO = {"task": "ppo", "num_ppo_epochs": 2}
SPLIT = {"pp": 2, "overlap_grad_reduce": True, "overlap_param_gather": True}


@pytest.mark.parametrize(
    "flags",
    [pytest.param(DROPOUT, marks=medium), *(pytest.param(each, marks=slow) for each in (DYNAMIC, PPO, MULTI_TURN))],
    ids=["dropout", "dynamic", "ppo", "multi-turn"],
)
def test_staleness_0_is_the_synchronous_run(flags, configure, dataset):
    # An evaluation must leave no trace in the noise that the next rollout's reward draws.
    flags = flags | {"val_dataset": [str(dataset("grpo", 2, 1))], "eval_steps": 3}
    synchronous, waiting = configure("a", None, **flags), configure("b", 0, **flags)
    run(synchronous, waiting)

    assert_identical(hf_tensors(last(waiting)), hf_tensors(last(synchronous)))
    assert set(logged(waiting, "staleness/max")) == {0}


@pytest.mark.parametrize(
    ("staleness", "dp", "flags", "expected"),
    [
        pytest.param(2, 1, DROPOUT, [0, 1, 2, 2, 2, 2], marks=medium, id="dropout"),
        pytest.param(1, 1, PPO, [0, 1, 1], marks=slow, id="ppo"),
        pytest.param(1, 2, SPLIT, [0, 1, 1, 1, 1, 1], marks=slow, id="dp2 pp2"),
        pytest.param(2, 1, DYNAMIC, None, marks=slow, id="dynamic"),
    ],
)
def test_the_delays_of_rewards_change_nothing(staleness, dp, flags, expected, configure, dataset, tmp_path):
    flags = flags | {"val_dataset": [str(dataset("grpo", 2, 1))], "eval_steps": 3}
    first, second = (configure(name, staleness, **flags) for name in "ab")
    run(first, second, dp=dp)

    assert_same_checkpoint(last(first), last(second))
    assert log(tmp_path / "a") == log(tmp_path / "b")
    ages = logged(first, "staleness/max")
    assert ages == expected if expected else 0 < max(ages) <= staleness
    # Evaluation samples with the present weights, and stale rollouts do not.
    assert max(logged(first, "eval_rollout_correction/k3_kl")) < 1e-9 or flags.get("tuner_type")
    assert logged(first, "rollout_correction/k3_kl")[-1] > 1e-6


@pytest.mark.parametrize(("staleness", "dp", "layout"), [(1, 1, {}), (2, 2, SPLIT)], ids=["one", "dp2 pp2"])
@slow
def test_the_delays_of_environments_change_nothing(staleness, dp, layout, configure):
    first, second = (configure(name, staleness, **MULTI_TURN, **layout) for name in "ab")
    run(first, second, dp=dp)

    assert logged(first, "reward") == logged(second, "reward") and max(logged(first, "staleness/max")) == staleness
    assert_identical(hf_tensors(last(first)), hf_tensors(last(second)))


@pytest.mark.parametrize("flags", [{}, MULTI_TURN], ids=["single-turn", "multi-turn"])
@slow
def test_the_first_rollouts_come_from_the_first_weights_and_none_from_past_the_end(flags, configure, tmp_path):
    frozen, ahead = configure("a", None, lr=0.0, **flags), configure("b", 2, lr_warmup_iters=0, **flags)
    run(frozen, (ahead, {"REWARD_CALLS": str(tmp_path / "calls")}))

    for key in "reward", "rollout_correction/rollout_log_ppl":
        assert logged(ahead, key)[:3] == pytest.approx(logged(frozen, key)[:3], rel=1e-5)
    assert logged(ahead, key)[3] != pytest.approx(logged(frozen, key)[3], rel=1e-5)
    assert list(map(json.loads, (tmp_path / "calls").read_text().splitlines())) == [[step, 8] for step in range(6)]
    assert trained_prompts(ahead) == trained_prompts(frozen)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [{}, MULTI_TURN], ids=["single-turn", "multi-turn"])
@slow
def test_the_cuda_branch_trains_as_a_cpu_does(flags, configure):
    on_cpu, on_cuda = (configure(name, 1, train_iters=3, lr=1e-3, **flags) for name in "ab")
    run(on_cpu)
    run(on_cuda, cuda=True)

    assert logged(on_cuda, "reward") == pytest.approx(logged(on_cpu, "reward"))
    assert logged(on_cuda, "grad_norm") == pytest.approx(logged(on_cpu, "grad_norm"), rel=1e-4)
    assert_same_tensors(hf_tensors(last(on_cuda)), hf_tensors(last(on_cpu)))
