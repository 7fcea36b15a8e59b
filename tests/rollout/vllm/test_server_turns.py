"""Episodes' turns against the mock server."""

import asyncio
import threading

import pytest
import torch
import torch.distributed as dist

from swift_megatron.envs.limits import LimitReached
from swift_megatron.errors import RunError
from swift_megatron.parallel.stop_requests import AbandonedStep
from swift_megatron.rollout.engines.vllm import create_vllm_sampler
from tests.rollout.vllm.mock_server import HANG_UP, STALL
from tests.rollout.vllm.support import PARAMS, IdleTrainer, all_at_once, play, request, turn, vllm_config
from tests.rollout.vllm.test_server import COMPLETIONS, FirstRankWeights
from tests.support.ranks import run_ranks


@pytest.fixture
def sampler(connect, mock):
    sampler = connect(mock)
    sampler.sync()
    return sampler


async def arrival(mock):
    while mock.script[COMPLETIONS]:
        await asyncio.sleep(0.002)


def test_a_turn_is_the_request_that_a_single_turn_would_be(sampler, mock):
    (output,) = play(sampler, all_at_once(turn([1, 8], seed=5)))
    sampler.generate([request([1, 8], seed=5)], PARAMS)
    as_turn, as_prompt = mock.bodies(COMPLETIONS)
    assert as_turn == as_prompt
    assert (output.tokens.tolist(), output.logprobs.tolist(), output.truncated) == ([8] * 3, [-2.0] * 3, True)


def test_a_group_stays_on_one_server(connect, start_mock):
    mocks = start_mock(), start_mock()
    sampler = connect(*mocks)
    sampler.sync()
    groups = [0, 0, 0, 1, 1, 2, 3, 3]
    outputs = play(sampler, all_at_once(*(turn([10 + each], 1, n, each) for n, each in enumerate(groups))))
    assert [each.tokens.tolist() for each in outputs] == [[10 + each] for each in groups]
    assert [{body["prompt"][0] for body in each.bodies(COMPLETIONS)} for each in mocks] == [{10, 12}, {11, 13}]


def test_more_turns_than_a_connection_pool_holds_are_on_the_server_at_once(sampler, mock):
    everyone, answer = threading.Barrier(130, timeout=30), mock.answer

    def answer_together(path, body):
        if path == COMPLETIONS:
            everyone.wait()
        return answer(path, body)

    mock.answer = answer_together
    assert len(play(sampler, all_at_once(*(turn([5], episode=n) for n in range(130))))) == 130


def test_a_slow_turn_holds_up_no_other_and_is_aborted_when_given_up(sampler, mock):
    mock.script[COMPLETIONS].append(STALL)

    async def episodes(engine):
        slow = asyncio.ensure_future(engine.generate(turn([5])))
        await arrival(mock)
        for _ in range(2):
            await engine.generate(turn([6], episode=1))
        assert mock.aborted.empty()
        slow.cancel()
        return await asyncio.to_thread(mock.aborted.get, timeout=30)

    assert play(sampler, episodes)["prompt"] == [5]


def test_an_episode_that_outgrows_the_context_is_cut_and_then_ended(sampler, mock):
    async def episodes(engine):
        last = await engine.generate(turn([5] * 15))
        with pytest.raises(LimitReached, match="--max_length"):
            await engine.generate(turn([5] * 16))
        return last

    assert play(sampler, episodes).tokens.tolist() == [5]
    assert len(mock.bodies(COMPLETIONS)) == 1


def test_a_passing_failure_is_retried(sampler, mock):
    mock.script[COMPLETIONS].extend([HANG_UP, (503, "busy")])
    assert play(sampler, all_at_once(turn([5])))[0].tokens.tolist() == [5] * 3


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([(500, "engine dead")], "500: engine dead"),
        ([HANG_UP] * 3, "no connection.*Gave up"),
        ([(200, {"choices": 7})], "TypeError"),
    ],
)
def test_a_failure_stops_the_run_and_no_episode_can_catch_it(sampler, mock, replies, cause):
    mock.script[COMPLETIONS].extend(replies)
    caught = []

    async def episodes(engine):
        try:
            await engine.generate(turn([5]))
        except Exception as error:
            caught.append(error)

    with pytest.raises(AbandonedStep, match=f"Sampling from vLLM failed.*{cause}"):
        play(sampler, episodes)
    assert not caught


def test_no_episode_is_played_before_a_sync(connect, mock):
    with pytest.raises(RunError, match="no sync has succeeded"):
        connect(mock).engine(PARAMS)


def play_then_fail_on_the_second_rank(url, folder):
    config, rank = vllm_config(vllm_server_base_url=[url]), dist.get_rank()
    sampler = create_vllm_sampler(config, FirstRankWeights(torch.nn.Linear(3, 2)), IdleTrainer(), folder, folder, 16)
    sampler.sync()
    (output,) = play(sampler, all_at_once(turn([5 + rank])))
    # The mock repeats an id that the tokenizer lacks, while the first rank's episode waits for a tool.
    with pytest.raises(AbandonedStep) as failure:
        play(sampler, all_at_once(turn([50])) if rank else lambda engine: asyncio.Event().wait())
    sampler.close()
    return output.tokens.tolist(), str(failure.value)


@pytest.mark.medium
def test_each_rank_sends_its_own_turns_and_a_failure_reaches_all(mock, config_folder):
    first, second = run_ranks(2, play_then_fail_on_the_second_rank, mock.url, config_folder)
    assert (first[0], second[0]) == ([5] * 3, [6] * 3)
    assert first[1] == second[1] and "id 50" in first[1]
