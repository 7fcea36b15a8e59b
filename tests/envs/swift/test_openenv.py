"""Against the real OpenEnv package. It brings some 70 packages, so uv keeps it in an environment of its own."""

import importlib.util
import json
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from swift_megatron.envs.swift.gym import OpenEnvScheduler
from swift_megatron.envs.swift.openenv_wrapper import OpenEnvWrapper
from tests.envs.swift.playing import contents, play, play_rows
from tests.support.episodes import MODEL, Scenario
from tests.support.models import write_rows

FLAGS = {"multi_turn_scheduler": "openenv_scheduler", "use_gym_env": True, "max_turns": 3, "tool_timeout": 40}
REQUIREMENTS = Path(__file__).parents[3] / "requirements" / "openenv-server.txt"


def python_with_openenv():
    if importlib.util.find_spec("openenv"):
        return [sys.executable]
    uv = [sys.executable, "-m", "uv", "--system-certs", "run", "--quiet", "--no-project", "--isolated"]
    python = [*uv, "--python", sys.executable, "--with-requirements", str(REQUIREMENTS), "python"]
    if (fetched := subprocess.run([*python, "-c", ""], capture_output=True, text=True)).returncode:
        pytest.skip(f"uv could not fetch OpenEnv: {fetched.stderr[-200:]}")
    return python


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port = tmp_path_factory.mktemp("openenv") / "port"
    with subprocess.Popen([*python_with_openenv(), Path(__file__).with_name("openenv_server.py"), port]) as process:
        try:
            while not (port.exists() and port.read_text()):
                assert process.poll() is None
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port.read_text()}"
        finally:
            process.terminate()


def row(server, secret=5):
    return {"env_config": {"base_url": server, "reset_kwargs": {"secret": secret}, "system_message": "Guess."}}


def open_games(server):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server}/open") as response:
        return json.load(response)


def guess(prompt, rng):
    return json.dumps({"number": int(rng.integers(1, 7))})


@pytest.mark.parametrize(
    ("text", "action"),
    [
        ('{"a": 1}', {"a": 1}),
        ('```json\n{"a": 1}\n```', {"a": 1}),
        (" left ", {"message": "left"}),
        ("7", {"message": "7"}),
        ("[" * 5000, {"message": "[" * 5000}),
    ],
    ids=range(5),
)
def test_actions_are_parsed(text, action):
    assert OpenEnvScheduler().parse_action(text) == action


def test_a_server_that_does_not_answer_is_named():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"no OpenEnv server answers at {url}" in play(["a"], row(url), fails=True, **FLAGS).failure


@pytest.mark.medium
def test_a_served_environment_trains(server, tiny_model, tmp_path):
    """Eight episodes at once, on a server with three places."""
    rows = [row(server, secret) | {"messages": [{"role": "user", "content": "-"}]} for secret in range(1, 7)]
    scenario = Scenario(tiny_model("llama", **MODEL), write_rows(tmp_path / "rows.jsonl", rows), guess, **FLAGS)
    for episode in scenario.assert_equals_float64().episodes:
        infos, messages = episode.transcript.infos, episode.transcript.messages
        assert episode.rewards.tolist() == pytest.approx([sum(infos["step_rewards"])])
        assert infos["gym_done"] == (infos["step_rewards"][-1] == 1)
        assert (messages[0]["content"], json.loads(messages[1]["content"])["hint"]) == ("Guess.", "guess")
    assert open_games(server) == 0


@pytest.mark.medium
def test_an_invalid_action_is_an_observation(server):
    played = play(["five", '{"number": 7}', '{"number": 5}'], row(server), **FLAGS)
    assert "number: Field required" in contents(played)[3] and "lower" in contents(played)[5]
    assert played.outcome.infos["step_rewards"] == [0.0, -0.2, 1.0]


@pytest.mark.medium
def test_an_environments_error_drops_the_episode_and_frees_its_place(server):
    played = play_rows(lambda prompt, rng: '{"number": 13}', [row(server)] * 5, **FLAGS)
    assert all("unlucky" in each.failure for each in played) and open_games(server) == 0


@pytest.mark.medium
def test_a_session_outlives_the_servers_pings(server):
    wrapper = OpenEnvWrapper(row(server)["env_config"])
    wrapper.reset()
    time.sleep(4)
    assert wrapper.step({"number": 5})[1:3] == (1.0, True)
    wrapper.close()


@pytest.mark.medium
def test_a_subclass_may_block_on_the_wrapper_and_use_the_tables(server, plugin):
    plugin("""
        class Own(OpenEnvScheduler):
            async def on_trajectory_start(self, requests):
                wrapper = self._create_env(requests[0].data_dict["env_config"])
                observation, _ = await asyncio.to_thread(wrapper.reset)
                requests[0].messages = [{"role": "user", "content": observation["hint"]}]
                self._envs[requests[0].uuid] = wrapper

            async def on_turn_end(self, request, choice, turn):
                observation, reward, done, _ = self._envs[request.uuid].step({"number": int(choice.message.content)})
                self._pending_obs[request.uuid] = observation["hint"]
                if done:
                    await self._close_and_remove(request.uuid)
                return {"done": done, "rollout_infos": {"total_reward": reward}}

        multi_turns["own"] = Own
    """)
    played = play(["2", "5"], row(server), **FLAGS | {"multi_turn_scheduler": "own"})
    assert contents(played) == ["guess", "2", "higher", "5"] and open_games(server) == 0
