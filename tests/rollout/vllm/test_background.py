"""Weights that are captured now and loaded later, and replaced while requests are open."""

import asyncio
from dataclasses import replace

import pytest

from swift_megatron.envs.limits import LimitReached
from swift_megatron.parallel.stop_requests import AbandonedStep
from tests.rollout.vllm.mortal_server import MortalServer
from tests.rollout.vllm.support import PARAMS, request, turn

COMPLETIONS = "/v1/completions"


@pytest.fixture
def mock(start_mock):
    return start_mock(kind=MortalServer)


@pytest.fixture
def background(connect, mock, weights):
    """Version v has the bias v."""
    background = connect(mock).background(in_flight=True)
    for version in (1, 2, 3):
        weights.module.bias.data.fill_(version)
        background.capture(version)
    return background


async def until_waiting(mock, requests):
    for _ in range(requests):
        assert await asyncio.to_thread(mock.waiting.acquire, timeout=30)


def test_a_capture_calls_no_server_and_a_load_removes_older_folders(background, mock, config_folder):
    root = config_folder / "work" / "vllm-weights"
    assert not mock.bodies("/pause")
    assert sorted(each.name for each in root.iterdir()) == ["1", "2", "3"]
    asyncio.run(background.load(2))
    assert mock.weights["bias"].tolist() == [2, 2]
    assert sorted(each.name for each in root.iterdir()) == ["2", "3"]


def test_a_capture_that_fails_abandons_the_step_so_that_the_run_saves(background, config_folder):
    (config_folder / "work" / "vllm-weights" / "4").touch()
    with pytest.raises(AbandonedStep, match="Sending weights to vLLM failed: FileExistsError"):
        background.capture(4)


@pytest.mark.parametrize("temperature", [1.0, 0.0])
def test_open_requests_go_on_under_new_weights_and_each_token_has_its_version(background, mock, temperature):
    mock.tokens_before_waiting, distinct = 2, 2 if temperature else 1

    async def run():
        await background.load(1)
        params = replace(PARAMS, max_tokens=5, temperature=temperature)
        open_request = asyncio.ensure_future(background.complete(request([5], count=2), params))
        for version, waiting in ((2, 1), (3, distinct)):
            await until_waiting(mock, waiting)
            await background.load(version)
        return await open_request

    outputs, bodies = asyncio.run(run()), mock.bodies(COMPLETIONS)
    assert len(outputs) == 2
    for each in outputs:
        assert each.versions.tolist() == (-each.logprobs).tolist() == [1, 1, 2, 2, 3]
        assert each.truncated
        asked = [(body["prompt"], body["max_tokens"]) for body in bodies]
        assert ([5, *each.tokens[:2]], 3) in asked and ([5, *each.tokens[:4]], 1) in asked
    assert len({body["seed"] for body in bodies}) == len(bodies) == 1 + 2 * distinct


def test_a_request_without_a_token_yet_starts_under_the_new_weights(background, mock):
    mock.tokens_before_waiting = 0

    async def run():
        await background.load(1)
        open_turn = asyncio.ensure_future(background.turn(turn([5]), PARAMS))
        await until_waiting(mock, 1)
        mock.tokens_before_waiting = None
        await background.load(2)
        return await open_turn

    output = asyncio.run(run())
    assert output.versions.tolist() == (-output.logprobs).tolist() == [2] * 3


def test_a_death_after_an_update_keeps_the_tokens_from_before_it(background, mock):
    mock.tokens_before_waiting = 1

    async def run():
        await background.load(1)
        open_turn = asyncio.ensure_future(background.turn(turn([5]), PARAMS))
        await until_waiting(mock, 1)
        await background.load(2)
        await until_waiting(mock, 1)
        mock.tokens_before_waiting = None
        mock.strike("dies", 0.1)
        return await open_turn

    output = asyncio.run(run())
    assert output.versions.tolist() == (-output.logprobs).tolist() == [1, 2, 2]


def test_a_turn_that_fills_the_context_ends_its_episode(background):
    with pytest.raises(LimitReached):
        asyncio.run(background.turn(turn([5] * 16), PARAMS))
