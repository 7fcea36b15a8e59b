"""Rewards that do not return."""

import asyncio
import contextlib
import re
import signal
import threading

import pytest

from swift_megatron.config import TrainConfig
from swift_megatron.rewards import watchdog
from swift_megatron.rewards.registry import register_reward
from swift_megatron.rewards.scorer import RewardScorer
from swift_megatron.rewards.watchdog import BrokenOff


def waits(completions):
    threading.Event().wait()


async def awaits(completions):
    await asyncio.Event().wait()


def swallows(completions):
    with contextlib.suppress(BaseException):
        threading.Event().wait()
    return [0]


def backtracks(completions):
    re.fullmatch(r"(a+)+b", "a" * 80)


async def prompt(completions):
    return [1]


@pytest.mark.parametrize("function", [waits, awaits, swallows, pytest.param(backtracks, marks=pytest.mark.slow)])
def test_a_reward_that_hangs_is_named_when_its_time_is_up(scorer, score, function):
    register_reward("prompt", prompt)
    register_reward("mine", function)
    with pytest.raises(BrokenOff, match=f"The reward {function.__name__} did not return within --reward_timeout 0.1"):
        score(scorer("prompt", "mine", reward_timeout=0.1), ["a"])


def test_it_is_named_while_it_waits_and_yields_to_a_stop_signal(tokenizer, score, monkeypatch, capsys):
    monkeypatch.setattr(watchdog, "NOTE_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "STOP_GRACE_SECONDS", 0)
    register_reward("mine", waits)
    signals = iter([0, signal.SIGTERM])
    rewards = RewardScorer(TrainConfig(task="grpo", model="x", reward_funcs=["mine"]), tokenizer, signals.__next__)
    with pytest.raises(BrokenOff, match="waits was broken off") as raised:
        score(rewards, ["a"])
    assert raised.value.stop_signal == signal.SIGTERM
    assert capsys.readouterr().out.startswith("Waiting for the reward waits (")


def test_a_reward_stays_on_the_main_thread_where_its_own_alarms_work(scorer, score):
    register_reward("mine", lambda completions: [threading.current_thread() is threading.main_thread()])
    assert score(scorer("mine", reward_timeout=600), ["a"]).item() == 1
