"""Plays scripted episodes with no model."""

import asyncio
import functools

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.envs.limits import Limits
from swift_megatron.envs.players import create_player
from swift_megatron.envs.runner import Assignment, EpisodeRunner
from swift_megatron.types import Sample
from tests.support.scripted_sampler import ScriptedSampler
from tests.support.tokenizer import tiny_tokenizer

tokenizer = functools.cache(tiny_tokenizer)
END = "<|im_end|>"


def runner_for(max_length=3000, **flags):
    flags = {"reward_funcs": ["format"], "max_completion_length": 200} | flags
    config = TrainConfig(task="grpo", model="x", dataset=["a.jsonl"], **flags)
    dialogues = Dialogues(config, tokenizer())
    return EpisodeRunner(create_player(config, dialogues), dialogues, Limits.of(config, max_length))


def play_rows(script, rows, sampled_at=None, **flags):
    runner, turns = runner_for(**flags), [{"role": "user", "content": "Go."}]
    samples = [Sample(0, np.ones(1, np.int32), columns={"messages": turns, "prompt": turns} | row) for row in rows]

    async def play():
        assignments = [Assignment(sample, index, 0, index, sampled_at) for index, sample in enumerate(samples)]
        played = await runner.play(assignments, ScriptedSampler(tokenizer(), script).for_turns())
        await runner.close(played)
        return played

    return asyncio.run(play())


def play(said, row=None, fails=False, **flags):
    """One episode, whose turns are `said` in order, and then the last of them again."""
    texts = iter(said)
    (played,) = play_rows(lambda prompt, rng: next(texts, said[-1]), [row or {}], **flags)
    assert bool(played.failure) == fails, played.failure
    return played


def trained(played):
    return [tokenizer().decode(turn.output.tokens[turn.trained]) for turn in played.session.generations]


def prompts(played):
    return [tokenizer().decode(turn.prompt.tokens) for turn in played.session.generations]


def contents(played):
    return [message["content"] for message in played.outcome.messages]
