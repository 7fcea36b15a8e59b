"""Plays episodes with scripted turns and no model."""

import asyncio
import contextlib
import types
from pathlib import Path
from unittest import mock

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.envs.limits import Limits
from swift_megatron.envs.players import create_player
from swift_megatron.envs.runner import Assignment, EpisodeRunner
from swift_megatron.plugins import loader
from swift_megatron.types import Sample
from tests.support.scripted_sampler import ScriptedSampler
from tests.support.tokenizer import tiny_tokenizer

QUESTION = [{"role": "user", "content": "Go."}]


def build_runner(plugin, tokenizer=None, **flags):
    """`plugin` maps names to what a plugin file would define."""
    defaults = {"reward_funcs": ["format"], "max_completion_length": 2000, "max_length": 4000}
    config = TrainConfig(task="grpo", model="org/tiny", dataset=["rows.jsonl"], **defaults | flags)
    dialogues = Dialogues(config, tokenizer or tiny_tokenizer())
    with mock.patch.object(loader, "_loaded", {Path("plugin.py"): types.SimpleNamespace(**plugin)}):
        player = create_player(config, dialogues)
    return EpisodeRunner(player, dialogues, Limits.of(config, config.max_length))


def play(plugin, turns, rows=({},), rollouts=1, tokenizer=None, delay=0.0, **flags):
    """The ended episodes of all rollouts. The turn after k earlier ones of its episode is `turns[k]`, or the last."""
    tokenizer = tokenizer or tiny_tokenizer()
    runner = build_runner(plugin, tokenizer, **flags)
    samples = [
        Sample(n, np.ones(1, np.int32), columns={"messages": QUESTION, "prompt": QUESTION} | row)
        for n, row in enumerate(rows)
    ]

    async def all_rollouts():
        played = []
        async with contextlib.AsyncExitStack() as stack:
            await runner.player.open()
            stack.push_async_callback(runner.player.close)
            for _ in range(rollouts):
                assignments = [Assignment(sample, n, n, n) for n, sample in enumerate(samples)]
                own = await runner.play(assignments, _InOrder(tokenizer, turns, delay))
                await runner.close(own)
                played += own
        return played

    return asyncio.run(all_rollouts())


class _InOrder:
    def __init__(self, tokenizer, turns, delay):
        self._tokenizer, self._turns, self._delay, self._asked = tokenizer, turns, delay, []

    async def generate(self, request):
        text = self._turns[min(self._asked.count(request.episode), len(self._turns) - 1)]
        self._asked.append(request.episode)
        await asyncio.sleep(self._delay)
        return ScriptedSampler(self._tokenizer, lambda *_: text).turn(request.prompt, request.seed, request.max_tokens)

    def release(self, episode):
        pass
