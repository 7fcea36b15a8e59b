import asyncio
import functools
import math
import os
import sys

import numpy as np
import pytest
import torch

from swift_megatron.errors import ConfigError, DataError, RunError
from swift_megatron.rewards.keywords import TrainerState
from swift_megatron.rewards.orm import ORM, AsyncORM
from swift_megatron.rewards.registry import register_reward
from swift_megatron.types import Sample

USER = {"role": "user", "content": "2+3?"}


def test_a_function_gets_trls_keywords(scorer, score, tokenizer):
    seen = {}
    register_reward("spy", lambda **keywords: seen.update(keywords) or [1, None])
    values = score(scorer("spy"), ["5<special>", "6"], prompt=[None, "2+3="], level=[None, 2])
    np.testing.assert_array_equal(values, [[1.0], [np.nan]], strict=True)
    assert callable(seen.pop("log_metric")) and callable(seen.pop("log_extra"))
    assert seen == {
        "prompts": [[USER], "2+3="],
        "completions": [[{"role": "assistant", "content": "5"}], "6"],
        "completion_ids": [tokenizer.encode("5<special><|im_end|>"), tokenizer.encode("6<|im_end|>")],
        "messages": [[USER], [USER]],
        "level": [None, 2],
        "trainer_state": TrainerState(global_step=3, max_steps=8),
    }


@pytest.mark.parametrize(("truncated", "reason", "end"), [(False, "stop", "<|im_end|>"), (True, "length", "")])
def test_a_class_gets_ms_swifts_keywords(scorer, score, tokenizer, truncated, reason, end):
    seen = {}

    class Spy(ORM):
        def __call__(self, texts, **keywords):
            seen.update(keywords, texts=texts)
            return [self.args.max_completion_length]

    register_reward("spy", Spy)
    assert score(scorer("spy", max_completion_length=77), ["5<special>"], truncated, solution=["5"]).item() == 77
    assert len(seen.pop("request_id")) == 1
    assert seen == {
        "texts": ["5<special>"],
        "messages": [[USER, {"role": "assistant", "content": "5<special>"}]],
        "prompt": [[USER]],
        "solution": ["5"],
        "response_token_ids": [tokenizer.encode("5<special>" + end)],
        "finish_reason": [reason],
        "is_truncated": [truncated],
        "prompt_id": ["prompt_10"],
        "rollout_infos": [{}],
        "trainer_state": TrainerState(3, 8),
    }


def test_a_reward_that_edits_its_input_changes_nothing_else(scorer, score):
    register_reward("pop", lambda tests: [own.pop() for own in tests])
    shared = [1, 2]
    assert score(scorer("pop", "pop"), ["a", "b"], tests=[shared, shared]).tolist() == [[2, 2], [2, 2]]
    assert shared == [1, 2]


def test_names_are_class_or_function_names_and_unique(scorer):
    def brevity(completions, limit=1):
        return [0.0] * len(completions)

    register_reward("short", brevity)
    register_reward("partial", functools.partial(brevity, limit=2))
    register_reward("nameless", lambda completions: [])
    names = scorer("format", "short", "partial", "nameless", "format").names
    assert names == ["Format", "brevity", "partial", "nameless", "Format_2"]


@pytest.mark.parametrize(
    "result", [np.array([1, 0], np.float32), torch.tensor([1.0, 0.0]), (True, np.False_), [torch.tensor(1), 0]]
)
def test_arrays_tensors_and_booleans_are_numbers(scorer, score, result):
    register_reward("fixed", lambda completions: result)
    assert score(scorer("fixed"), ["a", "b"]).tolist() == [[1], [0]]


def test_no_rewards_or_no_completions_give_an_empty_table(scorer, score):
    register_reward("never", lambda completions: 1 / 0)
    assert score(scorer("never", "format"), []).shape == (0, 2)
    assert score(scorer(reward_model=["judge"]), ["a"]).shape == (1, 0)


def test_async_rewards_run_together_on_one_loop(scorer, score):
    meeting = asyncio.Barrier(2)

    async def first(completions):
        await asyncio.wait_for(meeting.wait(), 10)
        return [1.0]

    class Second(AsyncORM):
        async def __call__(self, completions):
            await asyncio.wait_for(meeting.wait(), 10)
            return [2.0]

    register_reward("first", first)
    register_reward("second", Second)
    rewards = scorer("first", "format", "second")
    for _ in range(2):
        assert score(rewards, ["a"]).tolist() == [[1, 0, 2]]


def divides(completions):
    return [1 / len(text) for text in completions]


async def divides_later(completions):
    return [1 / len(text) for text in completions]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (divides, r"divides \(--reward_funcs mine\) failed on dataset row 11: ZeroDivisionError.*test_scorer.py, line"),
        (divides_later, "divides_later .* failed on dataset row 11: ZeroDivisionError.*test_scorer.py, line"),
        (lambda completions: [1 for text in completions if text], "mine returned 2 values for 3 .* dataset row 11"),
        (lambda completions: [1.0], "mine returned 1 values for 3 completions on the batch of .* 10; .* 11; .* 12"),
        (lambda completions: [1, 1, "1"], "mine returned '1', which is not a number, on dataset row 12"),
        (lambda completions: [1, -math.inf, 1], "mine returned -inf, which is not finite, on dataset row 11"),
        (lambda completions: None, "mine returned None instead of a list"),
    ],
)
def test_a_reward_that_raises_or_returns_the_wrong_thing_is_named_with_its_row(scorer, score, function, message):
    register_reward("mine", function)
    with pytest.raises(RunError, match=message):
        score(scorer("format", "mine"), ["a", "", "c"], prompt=["?"] * 3)


def test_a_failed_async_reward_does_not_wait_for_the_others(scorer, score):
    async def endless(completions):
        await asyncio.Event().wait()

    register_reward("endless", endless)
    register_reward("mine", divides_later)
    with pytest.raises(RunError, match="divides_later"):
        score(scorer("endless", "mine"), [""], prompt=["?"])


def test_an_unknown_name_suggests_the_nearest(scorer):
    with pytest.raises(ConfigError, match="acuracy is not a known reward. Did you mean accuracy"):
        scorer("acuracy")


def test_a_class_that_cannot_be_built_is_refused(scorer):
    class Broken(ORM):
        def __init__(self, url):
            pass

    register_reward("broken", Broken)
    with pytest.raises(ConfigError, match="broken could not be set up.*url"):
        scorer("broken")


def test_a_missing_column_is_refused_before_training(scorer):
    def sample(**columns):
        return Sample(4, np.ones(1, np.int32), columns={"messages": [USER], "prompt": [USER], **columns})

    rewards = scorer("format", "cosine")
    rewards.check_columns(sample(solution="5"))
    with pytest.raises(DataError, match="cosine needs a `solution` column.*row 4.*result.*--columns"):
        rewards.check_columns(sample(result="5"))


def test_a_class_sees_the_opening_of_the_answer_and_a_function_does_not(scorer, score):
    seen = {}

    class Spy(ORM):
        def __call__(self, completions, messages, **others):
            seen["class"] = completions[0], messages[0][-1]["content"], "response_prefix" in others
            return [0]

    def spy(completions, **others):
        seen["function"] = completions[0][0]["content"], "response_prefix" in others
        return [0]

    register_reward("class", Spy)
    register_reward("function", spy)
    score(scorer("class", "function"), ["a"], response_prefix=["<think>\n"])
    assert seen == {"class": ("<think>\na", "<think>\na", False), "function": ("a", False)}


def test_log_metric_and_log_extra_are_collected_for_each_batch(scorer, score):
    def chatty(completions, log_metric, log_extra):
        for text in completions:
            log_metric("length", torch.tensor(len(text)))
        log_extra("upper", [text.upper() for text in completions])
        return [0] * len(completions)

    register_reward("chatty", chatty)
    rewards = scorer("chatty", "chatty")
    rewards.check_columns(Sample(0, np.ones(1, np.int32), columns={"messages": [USER], "prompt": "?"}))
    for _ in range(2):
        score(rewards, ["a", "bcd"], prompt=["?"] * 2)
        assert [(row.metrics, row.extras) for row in rewards.log.rows(2)] == [
            ({"length": 2}, {"upper": text, "chatty_2/upper": text}) for text in ("A", "BCD")
        ]
    register_reward("short", lambda log_extra: log_extra("note", [1]) or [0, 0])
    with pytest.raises(RunError, match="short.*log_extra got 1 values of 'note' for 2 completions"):
        score(scorer("short"), ["a", "b"])


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda response_token_ids: [], "only if it is a class in `orms`"),
        (lambda environments: [], "Give --environment_factory"),
    ],
)
def test_a_keyword_that_is_no_column_gets_its_own_advice(scorer, function, advice):
    register_reward("mine", function)
    with pytest.raises(ConfigError, match=advice):
        scorer("mine").check_columns(Sample(0, np.ones(1, np.int32), columns={"messages": [USER], "prompt": "?"}))


async def exits_later(completions):
    sys.exit()


async def exits_in_a_task(completions):
    await asyncio.gather(exits_later(completions))


async def is_cancelled(completions):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    "function",
    [lambda completions: sys.exit(), lambda completions: os._exit(0), exits_later, exits_in_a_task, is_cancelled],
)
def test_a_reward_that_exits_has_failed(scorer, score, function):
    register_reward("mine", function)
    with pytest.raises(RunError, match="mine.* failed on dataset row 10: (it tried to exit|CancelledError)"):
        score(scorer("mine"), ["a"])


def test_escape_codes_in_a_rewards_error_are_spelt_out(scorer, score):
    def quotes(prompts):
        raise ValueError(prompts[0])

    register_reward("quotes", quotes)
    with pytest.raises(RunError) as raised:
        score(scorer("quotes"), ["a"], prompt=["\x1b[2J\x9b\r\u202e"])
    assert r"ValueError: \x1b[2J\x9b\x0d\u202e" in str(raised.value)
