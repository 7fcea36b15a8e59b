"""Servers that die, hang and restart. Whatever happens, a request gets what its seed and its version decide."""

import asyncio
import itertools
import random
import re
import signal
import time

import pytest

from swift_megatron.errors import RunError
from swift_megatron.parallel import stop_requests
from swift_megatron.parallel.stop_requests import AbandonedStep
from swift_megatron.rollout.engines.vllm.sampling import EngineLimits, sampling_options
from tests.rollout.vllm.mock_server import HANG_UP, choice
from tests.rollout.vllm.mortal_server import MortalServer, sampled_ids
from tests.rollout.vllm.real_engine import make_model
from tests.rollout.vllm.real_server import train
from tests.rollout.vllm.support import PARAMS, all_at_once, play, request, turn

COMPLETIONS = "/v1/completions"
SEEDS = range(4)


@pytest.fixture
def pair(start_mock):
    return start_mock(kind=MortalServer), start_mock(kind=MortalServer)


@pytest.fixture
def only(start_mock):
    return start_mock(kind=MortalServer)


def set_bias(weights, bias):
    weights.module.bias.data.fill_(bias)


def expected(bias):
    seeds = [sampling_options(request([5], seed=seed), PARAMS, EngineLimits(16, 52))["seed"] for seed in SEEDS]
    return [(sampled_ids(seed, 3, bias), [-bias] * 3) for seed in seeds]


def seen(outputs):
    return [(each.tokens.tolist(), each.logprobs.tolist()) for each in outputs]


def single_turn(sampler):
    return seen(group[0] for group in sampler.generate([request([5], seed=seed) for seed in SEEDS], PARAMS))


def multi_turn(sampler):
    return seen(play(sampler, all_at_once(*(turn([5], episode=seed, group=seed, seed=seed) for seed in SEEDS))))


def synchronous(sample):
    def run(sampler, weights):
        for bias in (1, 2):
            set_bias(weights, bias)
            sampler.sync()
            assert sample(sampler) == expected(bias)

    return run


def asynchronous(sampler, weights):
    background = sampler.background(in_flight=False)
    for bias in (1, 2):
        set_bias(weights, bias)
        background.capture(bias)
    set_bias(weights, 3)

    async def run():
        for bias in (1, 2):
            await background.load(bias)
            turns = [background.turn(turn([5], group=seed, seed=seed), PARAMS) for seed in SEEDS]
            outputs = await asyncio.gather(*turns)
            assert seen(outputs) == expected(bias)
            assert {version for each in outputs for version in each.versions} == {bias}

    asyncio.run(run())


RUNS = [synchronous(single_turn), synchronous(multi_turn), asynchronous]
# Each run makes at least this many calls to each server.
MOMENTS = range(1, 23)


def cases():
    # A server that hangs is away for longer than one call may take, and back before the wait for a server ends.
    fates = [(2, "dies", None), (2, "dies", 0.3), (1, "dies", 0.3), (2, "hangs", None), (1, "hangs", 2.4)]
    everything = [(*fate, run, moment) for fate, run, moment in itertools.product(fates, range(3), MOMENTS)]
    random.Random(0).shuffle(everything)
    quick = [case for case in everything if case[1] == "dies"][:6]
    return quick + [pytest.param(*case, marks=pytest.mark.slow) for case in everything[:60] if case not in quick]


@pytest.mark.parametrize(("count", "fate", "seconds", "run", "moment"), cases())
def test_a_server_lost_at_any_call_changes_no_result(connect, pair, weights, count, fate, seconds, run, moment):
    sampler = connect(*pair[:count], vllm_server_timeout=2 if fate == "hangs" else 30)
    pair[0].in_calls(moment, fate, seconds)
    RUNS[run](sampler, weights)
    assert pair[0].struck == [fate]


@pytest.mark.parametrize("sample", [single_turn, multi_turn])
def test_answers_from_start_up_weights_are_thrown_away(connect, only, weights, sample, monkeypatch):
    set_bias(weights, 1)
    sampler, reply = connect(only), only.reply
    sampler.sync()

    def restart_unseen(path, body):
        if path == COMPLETIONS and not only.struck:
            only.strike("dies", 0)
        return reply(path, body)

    monkeypatch.setattr(only, "reply", restart_unseen)
    assert sample(sampler) == expected(1)
    assert len(only.bodies(COMPLETIONS)) > len(SEEDS)


def test_a_server_that_comes_back_gets_the_weights_and_its_share_again(connect, pair, weights, caplog):
    set_bias(weights, 1)
    sampler = connect(*pair)
    sampler.sync()
    pair[0].strike("dies")
    assert single_turn(sampler) == expected(1)
    pair[0].strike("dies", 0)
    deadline = time.monotonic() + 30
    while "has the weights again" not in caplog.text and time.monotonic() < deadline:
        time.sleep(0.01)
    pair[0].calls.clear()
    assert single_turn(sampler) == expected(1)
    assert len(pair[0].bodies(COMPLETIONS)) == 2


@pytest.mark.parametrize("act", [single_turn, multi_turn, lambda sampler: sampler.sync()])
def test_the_step_is_abandoned_with_each_cause_once_none_is_left(connect, pair, act):
    sampler = connect(*pair, vllm_server_timeout=0.5)
    sampler.sync()
    for each in pair:
        each.strike("dies")
    with pytest.raises(AbandonedStep, match=f"no server is left.*vllm_server_timeout.*{pair[0].url}.*{pair[1].url}"):
        act(sampler)


@pytest.mark.parametrize("act", [single_turn, lambda sampler: sampler.sync()])
def test_a_stop_signal_ends_the_wait_for_a_server(connect, only, act, monkeypatch):
    sampler = connect(only, vllm_server_timeout=5)
    sampler.sync()
    monkeypatch.setattr(stop_requests._inbox, "received", signal.SIGTERM)
    act(sampler)
    only.strike("dies")
    with pytest.raises(AbandonedStep, match=f"failed: no connection to {only.url}") as raised:
        act(sampler)
    assert raised.value.stop_signal == signal.SIGTERM


@pytest.mark.parametrize(
    ("setting", "cause"), [({"logprobs_mode": "raw_logprobs"}, "raw_logprobs"), ({"max_model_len": 8}, "now holds 8")]
)
def test_a_server_that_comes_back_with_other_settings_is_not_used(connect, only, setting, cause):
    sampler = connect(only)
    sampler.sync()
    only.model_config |= setting
    only.strike("dies", 0)
    with pytest.raises(AbandonedStep, match=cause):
        sampler.sync()
    assert only.weights is None


def test_two_runs_do_not_take_a_server_from_each_other_in_turns(connect, only):
    first = connect(only)
    first.sync()
    only.version = "swift-megatron/another/1/0/label"
    with pytest.raises(AbandonedStep, match="weights of another run"):
        first.sync()
    assert len(only.bodies("/collective_rpc")) == 1


def test_a_request_that_one_server_fails_goes_to_another(connect, start_mock):
    mocks = start_mock(), start_mock()
    sampler = connect(*mocks)
    sampler.sync()
    mocks[0].script[COMPLETIONS].append((500, "out of memory"))
    assert sampler.generate([request([5])], PARAMS)[0][0].tokens.tolist() == [5] * 3
    assert mocks[0].bodies(COMPLETIONS) == mocks[1].bodies(COMPLETIONS)


def test_a_request_that_others_abort_is_sent_again_whole_but_not_for_ever(connect, mock):
    sampler, aborted = connect(mock), (200, {"choices": [choice([7]) | {"finish_reason": "abort"}]})
    sampler.sync()
    mock.script[COMPLETIONS].append(aborted)
    assert sampler.generate([request([5])], PARAMS)[0][0].tokens.tolist() == [5] * 3
    mock.script[COMPLETIONS].extend([aborted] * 8)
    with pytest.raises(RunError, match="lost 8 times"):
        sampler.generate([request([5])], PARAMS)


@pytest.mark.slow
@pytest.mark.parametrize("asynchronous", ["false", "true"])
def test_a_run_without_a_server_saves_and_says_why(mock, tmp_path, asynchronous):
    mock.model_config["max_model_len"], reply = 128, mock.reply
    mock.reply = lambda path, body: HANG_UP if len(mock.bodies(COMPLETIONS)) > 4 else reply(path, body)
    reward = "def low_ids(completion_ids, **columns):\n    return [float(ids[0]) for ids in completion_ids]\n"
    flags = {"async_generate": asynchronous, "train_iters": 4, "vllm_server_timeout": 5}
    printed, _ = train(make_model(tmp_path / "model", 0), [mock], tmp_path, reward, status=1, **flags)
    assert re.search(f"no server is left.*no connection to {mock.url}.*after step 2 of 4. That step is saved", printed)
    assert (tmp_path / "output" / "checkpoint-2").is_dir()
    assert "Traceback" not in printed
