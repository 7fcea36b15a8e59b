"""Faults, limits and closing, with players that are written for each case and no model."""

import asyncio
import contextlib
import math
import sys
import threading
import time

import numpy as np
import pytest

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.envs import calls
from swift_megatron.envs.calls import CallTimeout
from swift_megatron.envs.event_loop import EventLoop
from swift_megatron.envs.limits import LimitReached, Limits
from swift_megatron.envs.player import Outcome, Player
from swift_megatron.envs.runner import Assignment, EpisodeRunner
from swift_megatron.types import Sample
from tests.support.scripted_sampler import ScriptedSampler
from tests.support.tokenizer import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROW = Sample(0, np.ones(1, np.int32), columns={"messages": [{"role": "user", "content": "hello"}]})
# The first prompt has 9 tokens, a whole turn 5, and the exchange that follows it 10 more.
FIRST, TURN, EXCHANGE = 9, 5, 15


class Scripted(Player):
    """One turn, and then `act(session)`, which gives the fields of the outcome."""

    reward_names = ("own",)

    def __init__(self, act):
        self.act = act

    async def play(self, session):
        messages = session.prompt_messages()
        messages.append((await session.generate(messages)).reply.message)
        return Outcome(messages, 1, **{"rewards": [1]} | (await self.act(session) or {}))


class Talkative(Player):
    async def play(self, session):
        messages = session.prompt_messages()
        with contextlib.suppress(LimitReached):
            while not (turn := await session.generate(messages)).output.truncated:
                messages += [turn.reply.message, {"role": "user", "content": "hello"}]
        return Outcome(messages, 1)


def runner_of(player, most=None, keeps=True, stop_words=(), **limits):
    config = TrainConfig(task="grpo", model="m", dataset=["d"], tools=["t"], stop_words=list(stop_words))
    limits = Limits(**{"max_length": 1000, "max_completion_length": 20} | limits)
    return EpisodeRunner(player, Dialogues(config, TOKENIZER), limits, most, keeps_environments=keeps)


def start(runner, count, sampler=None):
    sampler = sampler or ScriptedSampler(TOKENIZER, lambda *_: "abcd").for_turns()
    return runner.play([Assignment(ROW, number, 0, number) for number in range(count)], sampler)


@pytest.fixture(scope="module")
def loop():
    return EventLoop()


@pytest.fixture
def play(loop):
    return lambda player, count=1, **options: loop.start(start(runner_of(player, **options), count)).result(60)


def as_async(function):
    async def call():
        function()

    return call


@pytest.mark.parametrize("kind", [lambda function: function, as_async], ids=["sync", "async"])
@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        TimeoutError("mine"),
        SystemExit(0),
        KeyboardInterrupt(),
        asyncio.CancelledError(),
        StopIteration(),
    ],
    ids=repr,
)
def test_whatever_users_code_raises_drops_one_episode_names_its_line_and_closes_it(error, kind, play):
    closed = []

    def fail():
        raise error

    async def act(session):
        session.on_close(lambda: closed.append(session.episode))
        if session.episode == 1:
            await session.call(kind(fail))

    played = play(Scripted(act), 3, tool_timeout=50, episode_timeout=50)

    assert [bool(each.failure) for each in played] == [False, True, False]
    assert type(error).__name__ in played[1].failure and "_timeout" not in played[1].failure
    assert played[1].failure.endswith(f"({__file__}, line {fail.__code__.co_firstlineno + 1})")
    assert sorted(closed) == [0, 1, 2]


def test_an_exit_in_a_task_that_a_tool_started_does_not_end_the_loop(play):
    async def tool():
        await asyncio.create_task(as_async(sys.exit)())

    assert "SystemExit" in play(Scripted(lambda session: session.call(tool)))[0].failure
    assert play(Talkative(), max_turns=1)[0].failure is None


def test_a_player_that_awaits_something_cancelled_loses_only_that_episode(play):
    async def act(session):
        if session.episode:
            (cancelled := asyncio.Future()).cancel()
            await cancelled

    assert [(each.failure or "")[:14] for each in play(Scripted(act), 2)] == ["", "CancelledError"]


def test_a_call_that_hangs_or_resists_times_out_and_the_episode_goes_on(play, monkeypatch):
    monkeypatch.setattr(calls, "_UNWIND_SECONDS", 0.01)
    release, texts = threading.Event(), []

    async def stubborn():
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)

    async def act(session):
        for function in (release.wait, stubborn):
            with pytest.raises(CallTimeout) as caught:
                await session.call(function)
            texts.append(str(caught.value))
        return {"rewards": [await session.call_untimed(lambda: 7)]}

    [played] = play(Scripted(act), tool_timeout=0.05)
    release.set()
    assert texts == [f"{name} did not return within --tool_timeout 0.05 seconds" for name in ("Event.wait", "stubborn")]
    assert played.outcome.rewards == [7] and played.stats["waited"] >= 0.1


def test_an_episode_that_outlasts_its_time_is_dropped_and_closed(play):
    closed = []

    async def act(session):
        session.on_close(lambda: closed.append(True))
        await session.call(asyncio.Event().wait)

    [played] = play(Scripted(act), episode_timeout=0.05)
    assert (played.failure, closed) == ("it did not end within --episode_timeout 0.05 seconds", [True])


def test_sync_calls_of_all_episodes_run_side_by_side_and_each_episodes_on_one_thread(play):
    everyone = threading.Barrier(64, timeout=50)

    async def act(session):
        thread = await session.call(threading.get_ident)
        await session.call(everyone.wait)
        return {"rewards": [thread == await session.call(threading.get_ident)]}

    assert [each.outcome.rewards for each in play(Scripted(act), 64)] == [[1]] * 64


def test_an_async_tools_threads_are_not_rationed_and_cannot_hold_up_the_exit(play):
    everyone = threading.Barrier(64, timeout=50)

    async def act(session):
        await asyncio.to_thread(everyone.wait)
        return {"rewards": [await asyncio.to_thread(lambda: threading.current_thread().daemon)]}

    assert [each.outcome.rewards for each in play(Scripted(act), 64)] == [[1]] * 64


def test_an_async_function_that_only_blocks_moves_to_threads_once_it_was_slow(play):
    others, threads = threading.Barrier(7, timeout=20), []

    async def quick():
        return threading.get_ident(), asyncio.get_running_loop()

    async def blocking():
        threads.append(threading.get_ident())
        time.sleep(0.3) if len(threads) == 1 else others.wait()
        return asyncio.get_running_loop()

    async def act(session):
        return {"rewards": [(threading.get_ident(), await session.call(blocking)) == await session.call(quick)]}

    assert [each.failure or each.outcome.rewards for each in play(Scripted(act), 8)] == [[1]] * 8
    assert len(set(threads)) == 8


def test_a_slow_async_function_that_awaits_stays_on_the_loop(play):
    async def both():
        time.sleep(0.3)
        async with asyncio.Lock():
            return threading.get_ident()

    async def act(session):
        return {"rewards": [await session.call(both) == threading.get_ident()]}

    assert [each.outcome.rewards for each in play(Scripted(act), 2)] == [[1]] * 2


def test_own_rewards_are_finite_numbers_or_missing(play):
    given = [True, np.float32(0.5), None, math.nan, math.inf, "1", [1.0], {"score": 1}, 10**400]

    async def act(session):
        return {"rewards": [given[session.episode]]}

    played = play(Scripted(act), len(given))
    assert [each.outcome.rewards[0] for each in played[:4]] == pytest.approx([1, 0.5, math.nan, math.nan], nan_ok=True)
    assert all(each.failure.startswith("the reward own must be a finite number or None") for each in played[4:])


def test_infos_that_cannot_reach_the_other_ranks_drop_their_episode(play):
    async def act(session):
        circle = {}
        circle["itself"] = circle
        return {"infos": circle}

    assert "Circular reference" in play(Scripted(act))[0].failure


def test_a_samplers_failure_is_the_runs_even_if_the_player_swallows_it(loop):
    closed = []

    def script(prompt, rng):
        if "again" in prompt:
            raise MemoryError("no room")
        return "abcd"

    async def act(session):
        session.on_close(lambda: closed.append(session.episode))
        if session.episode < 2:
            await asyncio.Future()
        with contextlib.suppress(Exception):
            await session.generate([{"role": "user", "content": "again"}])

    runner = runner_of(Scripted(act))
    with pytest.raises(MemoryError):
        loop.start(start(runner, 3, ScriptedSampler(TOKENIZER, script).for_turns())).result(60)
    loop.start(runner.abandon()).result(60)
    assert (sorted(closed), runner.sessions) == ([0, 1, 2], set())


@pytest.mark.parametrize(
    ("environment", "keeps", "most_open"), [(None, True, 2), ("given", False, 2), ("given", True, 6)]
)
def test_open_environments_are_bounded_unless_rewards_read_them(environment, keeps, most_open, loop):
    opened, counts = set(), []

    def close(episode):
        opened.remove(episode)
        raise OSError(episode)

    async def act(session):
        opened.add(session.episode)
        session.on_close(lambda: close(session.episode))
        await asyncio.sleep(0)
        counts.append(len(opened))
        return {"environment": environment}

    runner = runner_of(Scripted(act), most=2, keeps=keeps)
    played = loop.start(start(runner, 6)).result(60)
    errors = loop.start(runner.close(played)).result(60)
    assert (max(counts), opened) == (most_open, set())
    assert [error.args[0] for error in errors] == list(range(6)) and not any(each.failure for each in played)


LIMITS = [
    ({"max_turns": 3}, [5, 5, 5], "--max_turns", False),
    ({"max_completion_length": 3}, [3], "--max_completion_length", True),
    ({"scope": "total", "max_completion_length": 2 * EXCHANGE + 2}, [5, 5, 2], "--max_completion_length", True),
    ({"scope": "total", "max_completion_length": 2 * EXCHANGE}, [5, 5], "--max_completion_length", True),
    ({"max_length": FIRST + EXCHANGE}, [5, 5], "--max_length", True),
    ({"max_length": FIRST + EXCHANGE - 1}, [5], "--max_length", True),
    ({"positions": FIRST + EXCHANGE + 2}, [5, 2], "--max_length", True),
    ({"positions": FIRST + EXCHANGE}, [5], "--max_length", True),
    ({"max_turns": 2, "stop_words": ["b"], "max_completion_length": 3}, [2, 2], "--max_turns", False),
]


@pytest.mark.parametrize(("limits", "lengths", "flag", "truncated"), LIMITS)
def test_each_limit_ends_an_episode_and_is_named(limits, lengths, flag, truncated, play):
    [played] = play(Talkative(), **limits)
    assert list(map(len, played.transcript.turns)) == lengths
    assert (played.transcript.limit, played.session.truncated) == (flag, truncated)


def test_a_first_prompt_that_is_too_long_names_the_flag(play):
    assert "leaves no room within --max_length 8" in play(Talkative(), max_length=FIRST - 1)[0].failure


def test_a_long_observation_keeps_its_start_and_its_end(play):
    session = play(Talkative(), max_turns=1, max_observation_length=5)[0].session
    assert [session.observation(text) for text in ("12345", "123456789")] == [
        "12345",
        "123\n[4 characters left out]\n89",
    ]


def test_async_code_that_blocks_the_loop_is_found(loop):
    release = threading.Event()

    async def blocking():
        release.wait(50)

    running = loop.start(blocking())
    while not (stall := loop.stall()):
        time.sleep(0.01)
    release.set()
    running.result(60)
    assert (stall.function, stall.place) == ("blocking", f"{__file__}, line {blocking.__code__.co_firstlineno + 1}")


def test_episodes_that_are_cancelled_are_not_kept(loop):
    async def run():
        waiting = asyncio.Event()

        async def act(session):
            waiting.set()
            await asyncio.Future()

        runner = runner_of(Scripted(act))
        playing = asyncio.ensure_future(start(runner, 1, ScriptedSampler(TOKENIZER, lambda *_: "abcd").for_turns()))
        await waiting.wait()
        playing.cancel()
        await asyncio.wait([playing])
        return runner._tasks

    assert loop.start(run()).result(60) == set()
