import functools

import pytest

from tests.rollout.multi_turn import plugin
from tests.support.episodes import MODEL, Scenario


@pytest.fixture
def scenario(tiny_model, dataset):
    """`scenario(player, task, **flags)`. `--tools` only makes it a run of episodes: `player` takes their place."""

    def build(player, task="grpo", script=plugin.babble, model=None, **flags):
        defaults = {"external_plugins": [plugin.__file__], "tools": ["add"], "reward_funcs": ["id_sum"]}
        defaults |= {"completion_length_limit_scope": "per_round", "max_completion_length": 6}
        prepare = functools.partial(plugin.play_with, player)
        return Scenario(
            model or tiny_model("llama", **MODEL), dataset("grpo"), script, task, prepare, **defaults | flags
        )

    return build
