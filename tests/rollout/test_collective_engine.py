"""What ends `serve`, and what reaches the batcher, on one rank without a model."""

import asyncio
import dataclasses
from concurrent.futures import Future
from types import SimpleNamespace as Has
from unittest import mock

import numpy as np
import pytest

from swift_megatron.rollout.engines import collective
from swift_megatron.rollout.engines.collective import CollectiveEngine, WholeCallBatcher
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.types import CompletionOutput, Image, TurnRequest
from swift_megatron.utils.background import in_background


@pytest.fixture
def batcher(monkeypatch):
    """It never ends a turn."""
    monkeypatch.setattr(collective, "dist", Has(get_world_size=lambda: 1, get_rank=lambda: 0))
    monkeypatch.setattr(collective, "gather_objects", lambda item, group: [item])
    return mock.Mock(**{"step.return_value": {}})


def turn(episode=0, max_tokens=4):
    return TurnRequest(episode, 0, np.ones(3, np.int32), max_tokens, seed=0)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_a_cancelled_turn_and_those_of_a_released_episode_leave_the_batcher(batcher):
    engine = CollectiveEngine(batcher)

    async def play():
        calls = [asyncio.ensure_future(engine.generate(turn(episode))) for episode in (0, 1, 1)]
        await until(lambda: batcher.add.call_count == 3)
        calls[0].cancel()
        engine.release(1)
        await until(lambda: batcher.cancel.call_count == 3 and batcher.release.called)
        steps = batcher.step.call_count
        await asyncio.sleep(0.05)
        return batcher.step.call_count - steps

    engine.serve(done := in_background(lambda: asyncio.run(play())))
    assert done.result() == 0
    assert sorted(batcher.cancel.call_args_list) == [mock.call(ticket) for ticket in range(3)]
    batcher.close.assert_called_once()


def test_serving_ends_when_told_to_although_a_turn_is_open(batcher):
    engine, done = CollectiveEngine(batcher), Future()

    async def give_up():
        call = asyncio.ensure_future(engine.generate(turn()))
        await until(lambda: batcher.step.called)
        done.set_result(None)
        await until(lambda: batcher.close.called)
        return call.done()

    answered = in_background(lambda: asyncio.run(give_up()))
    engine.serve(done)
    assert answered.result() is False


def test_an_images_file_is_sent_once_in_an_episode_and_reaches_the_batcher_in_every_turn(batcher, monkeypatch):
    engine, sent = CollectiveEngine(batcher), []
    first, second = (Image(name, 2, source=name) for name in (b"first", b"second"))

    def gather(news, group):
        sent.extend([image.source for image in each.images] for each in news.asked.values())
        return [news]

    async def play():
        for episode, images in (0, (first,)), (0, (first, second)), (1, (second,)):
            await engine.generate(dataclasses.replace(turn(episode), images=images))

    monkeypatch.setattr(collective, "gather_objects", gather)
    batcher.step.side_effect = lambda: {batcher.add.call_args.args[0]: Has(routed_experts=None)}
    engine.serve(in_background(lambda: asyncio.run(play())))
    assert sent == [[b"first"], [b"", b"second"], [b"second"]]
    added = [[image.source for image in call.args[1].images] for call in batcher.add.call_args_list]
    assert added == [[b"first"], [b"first", b"second"], [b"second"]]


def test_turns_with_different_limits_share_one_call():
    whole = CompletionOutput(np.arange(5), np.zeros(5), truncated=False)
    sampler = mock.Mock(**{"generate.return_value": [[whole]] * 2})
    batcher = WholeCallBatcher(sampler, SamplingParams(99, (4,), 9))
    for limit in (2, 7):
        batcher.add(limit, turn(max_tokens=limit))
    outputs = {ticket: (len(each.tokens), each.truncated) for ticket, each in batcher.step().items()}
    assert outputs == {2: (2, True), 7: (5, False)}
    [((requests, params), _)] = sampler.generate.call_args_list
    assert [request.max_tokens for request in requests] == [2, 7] and params.max_tokens == 7
