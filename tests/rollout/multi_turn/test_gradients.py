"""Forked, masked and dropped episodes against float64, in which every turn is a sequence of its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import trl

from tests.rollout.multi_turn.plugin import Interview
from tests.support.episodes import MODEL
from tests.trainers.online import oracle

medium, slow = pytest.mark.medium, pytest.mark.slow
PPO = {"task": "ppo", "num_ppo_epochs": 2, "train_iters": 3, "gamma": 0.9, "lam": 0.7, "kl_coef": 0.2}
PPO |= {"critic_lr": 0.05}
GRPO = {"beta": 0.1, "num_iterations": 2, "train_iters": 3}


@pytest.mark.parametrize("flags", [GRPO, PPO], ids=["grpo", "ppo"])
@medium
def test_forked_masked_and_dropped_episodes_in_training_and_evaluation(flags, scenario, dataset):
    flags = flags | {"val_dataset": [str(dataset("grpo", 2, 1))], "log_rollout_offpolicy_metrics": True}
    run = scenario(Interview(failing=[2], unmasked=[4]), **flags).assert_equals_float64()

    episodes, line = run.episodes[:8], run.trace.lines[0]
    assert [len(each.forks) for each in episodes] == [0, 1, 0, 0, 0, 1, 0, 1]
    assert [bool(each.failure) for each in episodes] == [number == 2 for number in range(8)]
    turns = [2, 3, 2, 3, 4, 2, 3]
    lengths = [sum(len(turn.tokens) for turn in own) for own in run.turns[0].values()]
    expected = {
        "num_turns": np.mean(turns),
        "tools/call_frequency": 2 * np.mean(turns),
        "tools/failure_frequency": 7 / (2 * sum(turns)),
        "episodes/forks": 3 / 7,
        "episodes/dropped": 1,
        "completions/mean_length": np.mean(lengths),
        "completions/min_length": min(lengths),
        "completions/clipped_ratio": np.mean([own[-1].tokens[-1] != 2 for own in run.turns[0].values()]),
    }
    assert {key: line[key] for key in expected} == pytest.approx(expected)
    assert "episodes/dropped" not in run.trace.lines[1], "the second pass over a rollout drops nothing"
    assert (run.trace.evaluation["episodes/dropped"], run.trace.evaluation["num_turns"]) == (1, np.mean(turns))


@pytest.mark.parametrize("flags", [GRPO, PPO], ids=["grpo", "ppo"])
@slow
def test_every_layout_trains_as_one_rank_does(flags, scenario):
    layouts = [{"dp": 2}, {"tp": 2, "pp": 2}, {"cp": 2}, {"share_prompts": False}]
    scenario(Interview(failing=[2], unmasked=[4]), **flags).assert_layouts_agree(layouts=layouts)


DROPPING = {
    "dapo": {"loss_type": ["dapo"], "overlong_filter": True, "scale_rewards": "batch"},
    "dr_grpo": {"loss_type": ["dr_grpo"], "max_turns": 3, "scale_rewards": "none"},
    "rloo": {"advantage_estimator": "rloo", "kl_in_reward": True, "beta": 0.3, "num_iterations": 2},
    "reinforce_plus_plus": {"advantage_estimator": "reinforce_plus_plus", "scale_rewards": "batch"},
    "ppo": PPO | {"overlong_filter": True},
}


@pytest.mark.parametrize("case", DROPPING)
@slow
def test_groups_that_are_left_with_one_episode_or_none(case, scenario):
    player = Interview(failing=[0, 1, 2, 3, 4, 6, 7, 9])
    run = scenario(player, global_batch_size=16, **DROPPING[case]).assert_equals_float64()

    empty, lone, *others = run.rollouts[0]
    assert np.isnan([empty.std, lone.std]).all()
    assert run.trace.lines[0]["reward_std"] == pytest.approx(np.average([each.std for each in others], weights=[3, 4]))


@pytest.mark.parametrize("task", ["grpo", "ppo"])
@pytest.mark.parametrize("dp", [1, 2])
@slow
def test_a_step_whose_episodes_were_all_dropped_has_no_gradient(task, dp, scenario):
    flags = {"global_batch_size": 4, "steps_per_generation": 2, "micro_batch_size": 1, "log_completions": True}
    trace = scenario(Interview(failing=range(4)), task, **flags).run(dp).trace

    assert (trace.lines[0]["loss"], trace.lines[0]["grad_norm"]) == (0, 0)
    assert "reward" not in trace.lines[0]
    assert not any(gradient.any() for gradient in trace.gradients[0].values())
    assert trace.lines[1]["grad_norm"] > 0


@slow
def test_dynamic_sampling_replaces_a_group_with_one_episode_left(scenario):
    run = scenario(Interview(failing=[0, 1, 2]), dynamic_sample=True, train_iters=1).run()

    assert len(run.rollouts) == 2
    kept = [groups[1] for groups in run.rollouts]
    assert run.trace.lines[0]["reward"] == pytest.approx(np.mean([group.totals for group in kept]))
    assert run.trace.lines[0]["episodes/dropped"] == 6


@pytest.mark.gpu
@pytest.mark.parametrize(("flags", "dp"), [(GRPO, 2), (PPO, 1)], ids=["grpo dp2", "ppo"])
@slow
def test_the_cuda_branch(flags, dp, scenario):
    scenario(Interview(failing=[2]), script=None, **flags).assert_equals_float64(dp, cuda=True)


@pytest.fixture(scope="module")
def with_qwen3_template(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model("llama", **MODEL), tmp_path_factory.mktemp("qwen3") / "model")
    shutil.copy(Path(trl.__file__).with_name("chat_templates") / "qwen3.jinja", folder / "chat_template.jinja")
    return folder


@pytest.mark.parametrize(
    ("template", "layout"),
    [
        pytest.param("qwen3", {}, marks=medium),
        pytest.param("chatml", {}, marks=slow),
        pytest.param("qwen3", {"tp": 2, "pp": 2}, marks=slow),
        pytest.param("chatml", {"dp": 2}, marks=slow),
    ],
    ids=str,
)
def test_the_samplers_logprobs_are_the_trainers_on_every_turn(template, layout, scenario, with_qwen3_template):
    """Qwen3's template opens a turn with an empty thought, which it takes out again once the user has answered."""
    flags = {"model": with_qwen3_template, "enable_thinking": False} if template == "qwen3" else {}
    flags |= {"log_rollout_offpolicy_metrics": True, "temperature": 0.7}
    played = scenario(Interview(forgets=template == "chatml"), script=None, **flags)
    run = played.run(**layout)

    forks = [len(each.forks) for each in run.episodes[:8]]
    assert forks == ([1, 2, 3, 1, 2, 3, 1, 2] if template == "qwen3" else [0, 1, 0, 0, 0, 1, 0, 1])
    # k3 is about half the mean squared gap, so no token of about 140 can be off by 1e-3.
    assert [line["rollout_correction/k3_kl"] < 1e-9 for line in run.trace.lines] == [True, True]
    model = oracle.load(played.config().model)
    for turn in (turn for own in run.turns[0].values() for turn in own):
        logits = model(torch.tensor([turn.context + turn.tokens])).logits[0, len(turn.context) - 1 : -1]
        expected = (logits / 0.7).log_softmax(-1)[range(len(turn.tokens)), turn.tokens]
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
