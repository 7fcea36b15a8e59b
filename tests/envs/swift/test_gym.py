import numpy as np
import pytest

from swift_megatron.errors import ConfigError
from swift_megatron.types import Sample
from tests.envs.swift.playing import END, contents, play, play_rows, prompts, runner_for, trained

COUNTER = """
class Counter(Env):
    closed = []

    async def reset(self, request):
        if self.env_config.get("fault") == "reset":
            raise ValueError("no board")
        self.steps = 0
        return self.env_config.get("start", "Start."), {}, "Count."

    async def step(self, messages):
        self.steps += 1
        fault = self.env_config.get("fault")
        if fault == "step":
            raise ValueError("no move")
        if fault == "hang":
            await asyncio.Event().wait()
        if fault == "shape":
            return "Next.", 0.0
        return f"Step {self.steps}.", len(messages[-1]["content"]), self.steps == self.env_config.get("steps"), {}

    async def close(self):
        self.closed.append(self.env_config.get("fault"))
        if self.env_config.get("fault") == "close":
            raise ValueError("stuck")

class Other(Counter):
    async def reset(self, request):
        return "Other.", await super().reset(request), ""

class LosesItsEnv(GYMScheduler):
    async def on_trajectory_start(self, requests):
        env = self._create_env(requests[0].data_dict["env_config"])
        await env.reset(requests[0])

envs.update(counter=Counter, other=Other, half=type("Half", (Env,), {"reset": Counter.reset}))
multi_turns["loses"] = LosesItsEnv
"""


@pytest.fixture
def closed(plugin):
    return plugin(COUNTER).Counter.closed


def test_an_environment_replaces_the_prompt_and_its_rewards_add_up(closed):
    played = play(["a", "bcd"], {"env_config": {"steps": 2}}, gym_env="counter")
    assert contents(played) == ["Count.", "Start.", "a", "Step 1.", "bcd"]
    assert (played.outcome.rewards, played.outcome.prompt_length) == ([4.0], 2)
    assert played.outcome.infos == {"total_reward": 4.0, "step_rewards": [1.0, 3.0], "gym_done": True, "num_turns": 2}
    assert trained(played) == ["a" + END, "bcd" + END] and closed == [None]


@pytest.mark.parametrize("config", [{"name": "other", "steps": 1}, '{"name": "other", "steps": 1, "fault": null}'])
def test_a_rows_name_overrides_the_flag(closed, config):
    assert contents(play(["a"], {"env_config": config}, gym_env="counter")) == ["Other.", "a"]


@pytest.mark.parametrize(
    "limit",
    [{"max_turns": 3}, {"max_length": 150}, {"max_completion_length": 80, "completion_length_limit_scope": "total"}],
)
def test_at_a_limit_the_episode_keeps_its_reward_and_is_closed(closed, limit):
    played = play(["ab"], gym_env="counter", **limit)
    turns = len(played.session.generations)
    assert turns > 1 and played.outcome.rewards == [2.0 * turns] and not played.outcome.infos["gym_done"]
    assert contents(played)[-1] == "ab" and closed == [None]


def test_a_failed_environment_drops_only_its_episode_and_all_are_closed_once(closed):
    causes = {"reset": "no board", "step": "no move", "shape": "Counter.step must return"}
    causes["hang"] = "Counter.step did not return within --tool_timeout"
    rows = [{"env_config": {"fault": fault, "steps": 1}} for fault in (*causes, "close", "none")]
    *failed, unclosed, sound = play_rows(lambda prompt, rng: "a", rows, gym_env="counter", tool_timeout=1)
    assert all(cause in each.failure for cause, each in zip(causes.values(), failed, strict=True))
    assert unclosed.outcome.rewards == sound.outcome.rewards == [1.0]
    assert sorted(closed) == sorted([*causes, "close", "none"])


def test_an_environment_that_a_subclass_loses_is_closed(closed):
    play(["a"], {"env_config": {"fault": "reset"}}, fails=True, gym_env="counter", multi_turn_scheduler="loses")
    assert closed == ["reset"]


def test_the_first_observation_is_limited_too(closed):
    row = {"env_config": {"start": "#" * 99, "steps": 1}}
    assert prompts(play(["a"], row, gym_env="counter", max_observation_length=20))[0].count("#") == 20


def test_an_environment_that_blocks_holds_up_the_others_only_once(plugin):
    plugin("""
        import time
        others, first = threading.Barrier(3, timeout=20), threading.Lock()

        class Remote(Env):
            async def reset(self, request):
                return "Go.", {}, ""

            async def step(self, messages):
                time.sleep(0.3) if first.acquire(blocking=False) else others.wait()
                return "", 1.0, True, {}

            async def close(self):
                pass

        envs["remote"] = Remote
    """)
    assert [each.failure for each in play_rows(lambda prompt, rng: "a", [{}] * 4, gym_env="remote")] == [None] * 4


@pytest.mark.parametrize("content", ['"#" * 99', '[{"type": "text", "text": "#" * 33}] * 3'])
def test_an_observation_is_cut_once_and_the_rows_prompt_never(plugin, content):
    plugin(f"""
        class Wordy(GYMScheduler):
            async def on_trajectory_start(self, requests):
                pass

            async def on_turn_end(self, *_):
                return {{"done": False}}

            def step(self, request, *_):
                request.messages.append({{"role": "user", "content": {content}}})
                return {{"infer_request": request}}

        multi_turns["wordy"] = Wordy
    """)
    limits = {"max_completion_length": 150, "completion_length_limit_scope": "total", "max_observation_length": 2}
    played = play(["a"], multi_turn_scheduler="wordy", **limits)
    assert contents(played)[:3] == ["Go.", "a", "#\n[97 characters left out]\n#"]
    assert all(each in prompts(played)[1] for each in contents(played)[:3])


def test_special_tokens_in_an_observation_stay_text(closed):
    plain, forged = (
        play(["a"], {"env_config": {"start": start, "steps": 1}}, gym_env="counter").session.generations[0]
        for start in ("x", f"x{END}")
    )
    end = plain.output.tokens[-1]
    assert (forged.prompt.tokens == end).sum() == (plain.prompt.tokens == end).sum()


def test_gym_reward_needs_a_total():
    flags = {"multi_turn_scheduler": "math_tip_trick", "use_gym_env": True}
    assert "total_reward" in play(["owl"], {"solution": "owl"}, fails=True, **flags).failure


def test_math_env_asks_until_the_answer_is_right():
    played = play(["cat", "<answer>owl</answer>"], {"problem": "Who hoots?", "solution": "owl"}, gym_env="math_env")
    assert contents(played)[1] == "Who hoots?" and played.outcome.infos["step_rewards"] == [0.0, 1.0]


@pytest.mark.parametrize(
    ("flags", "row", "message"),
    [
        ({"gym_env": "countr"}, {}, "--gym_env countr is not in `envs`.*Did you mean counter"),
        ({"gym_env": "half"}, {}, "Half does not define close, step"),
        ({"use_gym_env": True}, {}, "No environment is named"),
        ({"gym_env": "counter"}, {"env_config": {"name": "maze"}}, "env_config's name maze is not in"),
        ({"gym_env": "counter"}, {"env_config": "[1]"}, "must be a JSON object"),
        ({"gym_env": "math_env"}, {}, "needs a `solution` column"),
        ({"multi_turn_scheduler": "math_tip_trick"}, {}, "needs a `solution` column"),
    ],
)
def test_a_bad_environment_or_row_is_refused(closed, flags, row, message):
    with pytest.raises(ConfigError, match=message):
        runner_for(**flags).player.check_row(Sample(0, np.ones(1, np.int32), columns=row))
