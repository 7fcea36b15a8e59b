"""With ms-swift's own files, which are not part of this project.

MS_SWIFT_EXAMPLES is a folder that holds its example plugins at any depth, such as `examples` of a checkout.
MS_SWIFT_SITE is a folder into which ms-swift 4.6 was installed with `pip install --target`.
"""

import os
import sys
from pathlib import Path

import pytest

from swift_megatron.plugins.loader import load_plugins
from tests.envs.swift.playing import END, contents, play, prompts, trained


def load_example(registration):
    if "MS_SWIFT_EXAMPLES" not in os.environ:
        pytest.skip("needs ms-swift's examples")
    files = Path(os.environ["MS_SWIFT_EXAMPLES"]).rglob("*plugin.py")
    load_plugins([str(next(path for path in files if registration in path.read_text()))])


@pytest.fixture(params=["absent", pytest.param("installed", marks=pytest.mark.slow)])
def ms_swift(request):
    if request.param == "installed":
        if "MS_SWIFT_SITE" not in os.environ:
            pytest.skip("needs ms-swift")
        sys.path.append(os.environ["MS_SWIFT_SITE"])
    yield
    if swift := sys.modules.get("swift"):  # A test that skipped has imported nothing.
        assert bool(getattr(swift, "__file__", None)) == (request.param == "installed")


def test_frozen_lake(ms_swift):
    load_example("envs['frozen_lake']")
    flags = {"multi_turn_scheduler": "gym_scheduler", "gym_env": "frozen_lake", "use_gym_env": True, "max_turns": 10}
    row = {"env_config": {"seed": 0, "size": 2, "p": 1.0}}
    played = play(
        ["Hm.", *(f"<action>{move}</action>" for move in ("up", "left", "down", "right", "up"))], row, **flags
    )
    assert contents(played)[1].startswith("FrozenLake 2x2") and contents(played)[3].startswith("Invalid response")
    assert played.outcome.rewards == [1.0] and played.outcome.infos["gym_done"]


def test_the_react_tool_scheduler(ms_swift):
    load_example("multi_turns['tool_call_scheduler']")
    call = "Action: calculator\nAction Input: 6*7\n"
    played = play([call, " So 42."], multi_turn_scheduler="tool_call_scheduler")
    assert prompts(played)[1].endswith(f"{call}{END}Result: 42") and not played.trajectory.forks
    assert trained(played) == [call + END, " So 42." + END]
    assert played.outcome.infos == {"tool_results": "Result: 42", "num_turns": 2}


def test_a_subclass_that_calls_the_base_classs_run(ms_swift, plugin):
    module = plugin("""
        class Twice(Env):
            closed = 0

            async def reset(self, request):
                return "Start.", {}, ""

            async def step(self, messages):
                return "Next.", 1.0, False, {}

            async def close(self):
                Twice.closed += 1

        class Own(GYMScheduler):
            async def run(self, request, config, **kwargs):
                output = await super().run(request, config, **kwargs)
                output.response_loss_mask[0][0] = 0
                return output

        envs["twice"], multi_turns["own"] = Twice, Own
    """)
    played = play(["xyz", "two"], gym_env="twice", multi_turn_scheduler="own", max_turns=2)
    assert contents(played) == ["Start.", "xyz", "Next.", "two"] and not played.trajectory.forks
    assert trained(played) == ["yz" + END, "two" + END]
    assert (played.outcome.rewards, module.Twice.closed) == ([2.0], 1)
