"""Agents that use the real `openai` client train, with the gradients of their calls taken one by one."""

import numpy as np
import pytest

from tests.envs.agent import plugin
from tests.support.episodes import MODEL, Scenario
from tests.trainers.online.runs import cases


@pytest.fixture
def scenario(tiny_model, dataset):
    flags = {"external_plugins": [plugin.__file__], "max_turns": 4, "reward_funcs": ["brevity"]}
    model = tiny_model("llama", **MODEL)
    return lambda agent, script=plugin.script, **own: Scenario(
        model, dataset("grpo"), script, agent=agent, **flags | own
    )


@pytest.mark.medium
@pytest.mark.parametrize("agent", cases(["plain", "streaming", "rewriting"], quick=["rewriting"]))
def test_gradients_equal_float64(agent, scenario):
    run = scenario(agent).assert_equals_float64()
    assert not any(each.failure for each in run.episodes)
    assert any(each.forks for each in run.episodes) == (agent == "rewriting")
    for each in run.episodes:
        assert each.rewards[0] == (each.transcript.prompt_length - len(each.transcript.messages)) / 10
        # An agent that runs out of turns raises, and so gives no reward of its own.
        assert np.isnan(each.rewards[1]) == ("tool_calls" in each.transcript.messages[-1])
    assert all(line["num_turns"] > 1 and line["tools/call_frequency"] > 0 for line in run.trace.lines)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["plain", "rewriting"])
def test_layouts_agree(agent, scenario):
    scenario(agent).assert_layouts_agree()


@pytest.mark.slow
def test_an_agent_trains_on_the_built_in_sampler(scenario):
    run = scenario("plain", None, max_completion_length=12).assert_equals_float64()
    assert not any(each.failure for each in run.episodes)
    assert all(line["grad_norm"] > 0 for line in run.trace.lines)
