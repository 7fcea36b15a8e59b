"""The examples' commands train, and their rewards tell a good episode from a bad one."""

import re

import pytest

from swift_megatron.config import parse_train_args
from tests.examples.commands import ROOT, script_commands
from tests.support.episodes import MODEL, Scenario
from tests.support.scripted_sampler import call_text

KEPT = {"tools", "environment_factory", "agent", "reward_funcs", "max_turns", "max_completion_length"}


def script(prompt, rng):
    if "Find my number" in prompt:
        return "Won." if "\ncorrect" in prompt else call_text("guess", number=int(rng.integers(1, 3)))
    a, b = map(int, re.findall(r"(\d+) times (\d+)", prompt)[0])
    if str(a * b) in prompt:
        return f"{a * b:,}"
    return call_text("multiply", a=a, b=b) if rng.random() < 0.75 else "No idea."


@pytest.mark.slow
@pytest.mark.parametrize("path", ["tools/tool.sh", "tools/environment.sh", "agent/run.sh"])
def test_an_example_trains(path, tiny_model):
    [(_, words)] = script_commands(f"examples/{path}")
    config = parse_train_args(words[0], words[1:]).config
    flags = {name: getattr(config, name) for name in KEPT if getattr(config, name)}
    flags["external_plugins"] = [str(ROOT / each) for each in config.external_plugins]
    run = Scenario(tiny_model("llama", **MODEL), ROOT / config.dataset[0], script, train_iters=1, **flags).run()
    assert not any(each.failure for each in run.episodes)
    assert max(each.rewards[0] for each in run.episodes) >= 0.8, [each.transcript.messages for each in run.episodes]
    assert run.trace.lines[0]["grad_norm"] > 0
