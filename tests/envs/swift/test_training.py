from pathlib import Path

import pytest

from tests.support.episodes import MODEL, Scenario
from tests.support.models import write_rows

PLUGINS = [str(Path(__file__).with_name("plugins.py"))]
BY_SCHEDULER = {"reward_funcs": ["asked_length"], "max_turns": 3}
STYLES = {
    "continues": BY_SCHEDULER | {"multi_turn_scheduler": "calculates"},
    "rewrites": BY_SCHEDULER | {"multi_turn_scheduler": "summarises"},
    "gym": {"gym_env": "vowels"},
}


def babble(prompt, rng):
    return "".join(rng.choice(list("aexyz"), rng.integers(2, 7)))


@pytest.fixture
def scenario(tiny_model, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": f"Row {n}."}], "env_config": {"steps": 2 + n % 3}} for n in range(8)
    ]
    model, dataset = tiny_model("llama", **MODEL), write_rows(tmp_path / "rows.jsonl", rows)
    return lambda style, script=babble, **flags: Scenario(
        model, dataset, script, external_plugins=PLUGINS, **STYLES[style] | flags
    )


@pytest.mark.medium
def test_a_scheduler_that_continues_its_message_equals_float64(scenario):
    run = scenario("continues").assert_equals_float64()
    for first, second, third in run.turns[0].values():
        result = second.context[len(first.context) + len(first.tokens) :]
        assert second.context == first.context + first.tokens + result and len(result) == 3
        assert first.trained.tolist() == [False] + [True] * (len(first.tokens) - 1)
        assert second.trained.all() and third.trained.all()


@pytest.mark.medium
def test_a_scheduler_that_rewrites_history_equals_float64(scenario):
    run = scenario("rewrites").assert_equals_float64()
    assert {len(episode.forks) for episode in run.episodes} == {2}


@pytest.mark.medium
def test_a_gym_environment_equals_float64(scenario):
    run = scenario("gym").assert_equals_float64()
    for episode in run.episodes:
        said = "".join(each["content"] for each in episode.transcript.messages if each["role"] == "assistant")
        assert episode.rewards.tolist() == pytest.approx([said.count("a") + len(said) / 10])
    assert len({len(episode.transcript.turns) for episode in run.episodes}) > 2
    assert "rewards/gym_reward/mean" in run.trace.lines[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{"task": "ppo"}, {"script": None, "max_completion_length": 8}], ids=["ppo", "sampler"]
)
def test_a_gym_environment_equals_float64_in_ppo_and_with_the_real_sampler(scenario, flags):
    scenario("gym", **flags).assert_equals_float64()


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_layouts_agree(scenario, style):
    scenario(style).assert_layouts_agree()
