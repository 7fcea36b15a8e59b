"""What TRL leaves open: faults, closing, limits and bad plugins."""

import asyncio
import sqlite3
import sys
import threading

import numpy as np
import pytest

from swift_megatron.errors import ConfigError, DataError
from swift_megatron.types import Sample
from tests.envs.trl.plugin import BY_COLUMN, Counter, add
from tests.support.playing import build_runner, play
from tests.support.scripted_sampler import call_text
from tests.support.tokenizer import tiny_tokenizer


def results(played):
    return [each["content"] for each in played.outcome.messages if each["role"] == "tool"]


def with_tool(body):
    def tool():
        """Acts."""
        return body()

    return {"tool": tool}


@pytest.mark.parametrize(
    ("body", "text", "failures"),
    [
        (lambda: 1 / 0, "{'error': 'division by zero'}", 1),
        (lambda: sys.exit(3), "SystemExit", 1),
        (lambda: "a\udcffb", "a", 0),
        (lambda: None, "None", 0),
        (lambda: "", "", 0),
        (lambda: [1, 2], "[1, 2]", 0),
        (lambda: [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "ab", 0),
        (lambda: [{"type": "image", "image": 1}], "only text is supported", 1),
        (lambda: "y" * 500, "[400 characters left out]", 0),
        (lambda: {}["z" * 500], "characters left out]", 1),
        (lambda: asyncio.sleep(0, "awaited"), "awaited", 0),
    ],
)
def test_whatever_a_tool_does_becomes_an_observation(body, text, failures):
    [played] = play(with_tool(body), [call_text("tool"), "Done."], tools=["tool"], max_observation_length=100)
    assert text in results(played)[0]
    assert (played.session.tool_calls, played.session.tool_failures) == (1, failures)
    assert played.outcome.messages[-1]["content"] == "Done."


def test_a_tool_that_hangs_times_out():
    never = threading.Event()
    [played] = play(with_tool(never.wait), [call_text("tool"), "Done."], tools=["tool"], tool_timeout=0.05)
    never.set()
    assert "tool did not return within --tool_timeout" in results(played)[0]


def test_async_calls_of_a_turn_run_together():
    barrier = asyncio.Barrier(2)

    async def meet():
        """Waits."""
        await barrier.wait()
        return "met"

    [played] = play({"meet": meet}, [call_text("meet") + "\n" + call_text("meet"), "Done."], tools=["meet"])
    assert results(played) == ["met", "met"]


def test_a_tool_that_edits_its_arguments_leaves_the_history_alone():
    def pop(items: list[int]):
        """Pops.

        Args:
            items: Some.
        """
        return items.pop()

    [played] = play({"pop": pop}, [call_text("pop", items=[1, 2]), "Done."], tools=["pop"])
    assert played.outcome.messages[1]["tool_calls"][0]["function"]["arguments"] == {"items": [1, 2]}
    assert not played.trajectory.forks


def test_the_last_turns_calls_are_not_run():
    calls = []
    [played] = play(with_tool(lambda: calls.append(1)), [call_text("tool")], tools=["tool"], max_turns=3)
    assert len(calls) == played.session.tool_calls == 2
    assert len(played.session.generations) == 3


def test_a_rows_own_tools_are_shown_once_beside_the_functions():
    own = [{"name": name, "description": "From the row.", "parameters": {}} for name in ("add", "other")]
    [played] = play({"add": add}, [call_text("other"), "Done."], [{"tools": own}], tools=["add"])
    prompt = tiny_tokenizer().decode(played.trajectory.prompt)
    assert (prompt.count("From the row."), prompt.count("Adds.")) == (1, 1)
    assert results(played) == ["{'error': 'Tool other not found.'}"]


def test_an_environment_is_reused_on_its_own_thread():
    built = []

    class Database:
        def __init__(self):
            built.append(self)
            self.connection = sqlite3.connect(":memory:")

        def reset(self, number):
            self.number = number
            return f"Find {number}."

        def query(self):
            """Queries."""
            return self.connection.execute("select ?", [self.number]).fetchone()[0]

    rows = [{"number": n, "messages": []} for n in (5, 6)]
    played = play({"Env": Database}, [call_text("query"), "Done."], rows, rollouts=2, environment_factory="Env")
    assert list(map(results, played)) == [["5"], ["6"]] * 2
    assert [each.outcome.environment for each in played] == built[1:] * 2
    assert played[0].outcome.messages[0] == {"role": "user", "content": "Find 5."}


def closing_environments(events):
    class Base:
        def reset(self, fault=None, **row):
            self.fault = fault
            events.append("reset")
            if fault == "reset":
                raise OSError("no sandbox")
            return 7 if fault == "observation" else None

        async def get_reward(self):
            if self.fault == "hang":
                await asyncio.Event().wait()
            return {None: 1, "text": "high", "infinite": float("inf")}[self.fault]

    class Close(Base):
        def close(self):
            """Has a docstring, and is still no tool."""
            events.append("close")

    class AsyncClose(Base):
        async def aclose(self):
            events.append("close")

    class Context(Base):
        def __enter__(self):
            events.append("enter")

        def __exit__(self, *error):
            events.append("close")

    class AsyncContext(Close):
        async def __aenter__(self):
            events.append("enter")

        async def __aexit__(self, *error):
            self.close()

    return {each.__name__: each for each in (Close, AsyncClose, Context, AsyncContext)}


@pytest.mark.medium
@pytest.mark.parametrize("name", closing_environments([]))
def test_every_environment_is_closed_once_and_a_failed_one_is_dropped(name):
    events = []
    causes = {None: None, "reset": "no sandbox", "observation": "must return text", "reward": "KeyError"}
    causes |= {"text": "finite number", "infinite": "finite number", "hang": "get_reward did not return within"}
    rows = [{"fault": fault} for fault in causes]
    played = play(
        closing_environments(events), [call_text("close"), "."], rows, environment_factory=name, tool_timeout=0.4
    )
    assert played[0].outcome.rewards == [1] and "not found" in results(played[0])[0]
    assert all(cause in each.failure for each, cause in zip(played[1:], list(causes.values())[1:], strict=True))
    assert events.count("close") == 1 + len(rows)  # One was built to be checked.
    assert events.count("enter") == ("Context" in name) * len(rows)


def test_a_close_that_needs_arguments_is_a_tool():
    class House:
        def reset(self):
            pass

        def close(self, door: str):
            """Shuts.

            Args:
                door: Which.
            """
            return f"{door} shut"

    [played] = play({"House": House}, [call_text("close", door="front"), "."], environment_factory="House")
    assert results(played) == ["front shut"]


def test_a_row_must_name_an_environment_and_have_its_columns():
    player = build_runner({"envs": BY_COLUMN}, environment_factory="envs").player
    assert player.reward_names == ["Counter"]
    for columns, has in (({}, "none"), ({"environment": ["x"]}, r"\['x'\]")):
        with pytest.raises(DataError, match=f"one of counter, silent, but dataset row 3 has {has}"):
            player.check_row(Sample(3, np.ones(1, np.int32), columns=columns))
    player.check_row(Sample(3, np.ones(1, np.int32), columns={"environment": "silent"}))
    with pytest.raises(DataError, match="reset needs a `target` column, which dataset row 3 lacks"):
        player.check_row(Sample(3, np.ones(1, np.int32), columns={"environment": "counter"}))


def unhinted(a):
    """Has no hint."""


def undescribed(a: int):
    """Has no Args."""


def positional(a: int, /):
    """Takes no name.

    Args:
        a: One.
    """


class Undocumented(Counter):
    def helper(self):
        pass


class Needy(Counter):
    def __init__(self, size):
        pass


class Judged(Counter):
    def get_reward(self, completion):
        pass


class Adding(Counter):
    add = staticmethod(add)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tools": ["ad"]}, "Did you mean add"),
        ({"tools": ["add", "add"]}, "two tools called add"),
        ({"tools": ["unhinted"]}, "--tools unhinted.*missing a type hint"),
        ({"tools": ["undescribed"]}, "no description for the argument 'a'"),
        ({"tools": ["positional"]}, "by position only"),
        ({"tools": ["Counter"]}, "not a function.*--environment_factory"),
        ({"environment_factory": "object"}, "no `reset` method"),
        ({"environment_factory": "instance"}, "must be a class"),
        ({"environment_factory": "empty"}, "empty dict"),
        ({"environment_factory": "Undocumented"}, "method helper.*no docstring.*Start its name with _"),
        ({"environment_factory": "Needy"}, "could not be built.*size"),
        ({"environment_factory": "Judged"}, "get_reward must take no arguments"),
        ({"environment_factory": "Adding", "tools": ["add"]}, "two tools called add"),
        ({"environment_factory": "silent", "reward_funcs": []}, "needs a reward"),
    ],
)
def test_a_bad_plugin_is_refused(flags, message):
    others = {"object": object, "instance": Counter(), "empty": {}, "silent": BY_COLUMN["silent"]}
    with pytest.raises(ConfigError, match=message):
        build_runner(globals() | others, **flags)
