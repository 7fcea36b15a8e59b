"""Two real servers: weights that are replaced in flight, asynchronous training, a death and a restart."""

import asyncio
import copy
import re
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch

from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.rollout.engines.vllm import create_vllm_sampler
from swift_megatron.utils.background import in_background
from tests.rollout.vllm.real_engine import CONTEXT, load, logprobs, make_model, token_lists
from tests.rollout.vllm.real_server import NEEDS_VLLM, RealServer, train
from tests.rollout.vllm.support import IdleTrainer, ModuleWeights, request, vllm_config

pytestmark = NEEDS_VLLM

PROMPT = [1, 90, 17]
REWARD = """
from pathlib import Path

def low_ids(completion_ids, row, **columns):
    with Path(__file__).with_name("rewarded.txt").open("a") as file:
        print(*row, file=file)
    return [sum(token < 140 for token in ids) / len(ids) for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), padding_ids=0)


@pytest.fixture(scope="module")
def servers(folder):
    with ExitStack() as stack:
        pair = []
        for _ in range(2):
            pair.append(RealServer(folder))
            pair[-1].start()
            stack.callback(pair[-1].kill)
        for each in pair:
            each.wait_until_up()
        yield pair


@pytest.fixture
def model(folder):
    return load(folder)


@pytest.fixture
def params(model):
    return SamplingParams(120, eos_ids=(), vocab_size=model.config.vocab_size, temperature=0.7)


@pytest.fixture
def sampler(one_rank, servers, folder, model, tmp_path):
    config = vllm_config(vllm_server_base_url=[each.url for each in servers])
    with closing(create_vllm_sampler(config, ModuleWeights(model), IdleTrainer(), folder, tmp_path, CONTEXT)) as made:
        yield made


@torch.no_grad()
def disturb(model):
    for weight in model.parameters():
        weight.add_(0.05 * torch.randn_like(weight))


def until_sampling(server, unless=lambda: False):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while not re.search(rb"^vllm:num_requests_running\S* [1-9]", direct.open(f"{server.url}/metrics").read(), re.M):
        assert not unless(), "the work ended before the server was seen to sample"
        time.sleep(0.01)


def gaps(model, output):
    return np.abs(logprobs(model, PROMPT, output.tokens, 0.7) - output.logprobs)


def test_each_token_is_from_the_version_that_it_names(sampler, servers, model, params):
    background, models = sampler.background(in_flight=True), []
    for version in range(2):
        disturb(model)
        models.append(copy.deepcopy(model))
        background.capture(version)

    async def run():
        await background.load(0)
        # More than a server runs at once, so that some have no token yet at the update.
        groups = asyncio.gather(*(background.complete(request(PROMPT, 10, seed), params) for seed in range(4)))
        await asyncio.to_thread(until_sampling, servers[0], groups.done)
        await background.load(1)
        return [each for group in await groups for each in group]

    outputs = asyncio.run(run())
    assert [len(each.tokens) for each in outputs] == [120] * 40
    assert {(0, 1), (1,)} <= {tuple(np.unique(each.versions)) for each in outputs}
    for each in outputs:
        by_version = np.stack([gaps(version, each) for version in models])
        assert by_version[each.versions, np.arange(120)].max() < 1e-4 < by_version.max()


def test_a_killed_servers_requests_get_the_same_tokens_elsewhere_and_it_rejoins(
    sampler, servers, model, params, caplog
):
    disturb(model)
    sampler.sync()
    requests = [request(PROMPT, 4, seed) for seed in range(4)]
    before = sampler.generate(requests, params)
    sampling = in_background(lambda: sampler.generate(requests, params))
    until_sampling(servers[1], sampling.done)
    servers[1].kill()
    try:
        assert token_lists(sampling.result()) == token_lists(before)
        assert f"{servers[1].url} is left out" in caplog.text
    finally:
        servers[1].start()
        servers[1].wait_until_up()
    deadline = time.monotonic() + 300
    while "has the weights again" not in caplog.text:
        assert time.monotonic() < deadline, caplog.text
        time.sleep(0.1)
    sampling = in_background(lambda: sampler.generate(requests, params))
    until_sampling(servers[1], sampling.done)
    assert max(gaps(model, each).max() for group in sampling.result() for each in group) < 1e-4


def test_training_goes_on_with_updates_in_flight(servers, folder, tmp_path):
    flags = {"async_generate": "true", "in_flight_updates": "true", "max_staleness": 2, "train_iters": 4}
    _, steps = train(folder, servers, tmp_path, REWARD, rows=32, max_completion_length=60, **flags)
    assert [line["step"] for line in steps] == [1, 2, 3, 4]
    assert 0 < max(line["staleness/max"] for line in steps) <= 2


def test_asynchronous_training_loses_no_prompt_with_a_server_that_is_killed_in_mid_rollout(servers, folder, tmp_path):
    """The last test, since it leaves one server dead."""
    flags = {"async_generate": "true", "train_iters": 4, "global_batch_size": 16, "max_completion_length": 60}
    training = in_background(lambda: train(folder, servers, tmp_path, REWARD, rows=16, **flags))
    while not (tmp_path / "rewarded.txt").exists() and not training.done():
        time.sleep(0.05)
    until_sampling(servers[1], lambda: training.done() and training.result())
    servers[1].kill()
    printed, steps = training.result()
    assert f"{servers[1].url} is left out" in printed
    assert Counter((tmp_path / "rewarded.txt").read_text().split()) == {str(row): 4 for row in range(16)}
    assert [(line["step"], line["staleness/max"]) for line in steps] == [(1, 0), (2, 1), (3, 1), (4, 1)]
    assert not (tmp_path / "output" / "vllm-weights").exists()
