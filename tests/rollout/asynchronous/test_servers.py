"""The trainer's side of a background sampler, against a stand-in that takes a random time for each token."""

import asyncio
import functools
import os
import random
from pathlib import Path

import numpy as np
import pytest

from swift_megatron.errors import RunError
from swift_megatron.rollout import synchronous
from swift_megatron.rollout.asynchronous.waits import advice
from swift_megatron.types import CompletionOutput
from tests.checkpoint.support import assert_identical, hf_tensors
from tests.rollout.asynchronous.support import MULTI_TURN, errors_of, last, lines, logged, run, trained_prompts

slow = pytest.mark.slow
SERVER = {"use_vllm": True, "vllm_mode": "server", "vllm_server_host": ["127.0.0.1"]}
STYLES = pytest.mark.parametrize("style", [{}, MULTI_TURN], ids=["single-turn", "multi-turn"])


class StandIn:
    """Each token is the letter of the version that sampled it. With `tail`, the first request never ends."""

    def __init__(self, tokenizer, tail):
        self._letters = [tokenizer.encode(letter, add_special_tokens=False)[0] for letter in "abcdefghijklm"]
        self._tail, self._captured, self._version, self._open = tail, set(), None, 0

    def background(self, *, in_flight):
        self._in_flight = in_flight
        return self

    def capture(self, version):
        assert all(version > each for each in self._captured)
        self._captured.add(version)

    async def load(self, version):
        assert version in self._captured and (self._in_flight or not self._open)
        if os.environ.get("SERVERS_DIE_AT") == str(version):
            raise RunError("No server is left.")
        await asyncio.sleep(random.SystemRandom().random() / 20)
        self._version = version

    async def complete(self, request, params):
        return [await self._sample(request.seed + index, params.max_tokens) for index in range(request.count)]

    async def turn(self, request, params):
        return await self._sample(request.seed, request.max_tokens)

    async def _sample(self, seed, most):
        rng, versions = np.random.default_rng(seed), []
        endless, self._tail = self._tail, False
        self._open += 1
        try:
            for _ in range(rng.integers(1, most + 1)):
                await asyncio.sleep(
                    3600 if endless else random.SystemRandom().random() / (10 if self._in_flight else 200)
                )
                versions.append(self._version)
        finally:
            self._open -= 1
        tokens, logprobs = np.array([self._letters[each] for each in versions]), rng.normal(-5.7, 0.3, len(versions))
        return CompletionOutput(
            tokens.astype(np.int32), logprobs.astype(np.float32), True, versions=np.array(versions, np.int32)
        )

    def close(self):
        pass


def use_stand_in(tail=False):
    synchronous.check_sampler = lambda *_: None
    synchronous.create_sampler = lambda setup, *_: StandIn(setup.tokenizer, tail)


def versions(row):
    return [ord(letter) - ord("a") for letter in row["completion"].replace("\n", "")]


@STYLES
@pytest.mark.parametrize("layout", [{}, {"pp": 2}], ids=["one", "pp2"])
@slow
def test_each_rollout_has_the_version_of_its_schedule(style, layout, configure, dataset):
    flags = SERVER | style | layout | {"val_dataset": [str(dataset("grpo", 2, 1))], "eval_steps": 3, "save_steps": 5}
    first, second = (configure(name, 2, num_iterations=2, train_iters=10, **flags) for name in "ab")
    run(first, second, prepare=use_stand_in)

    seen = {(row["step"], version) for row in lines(first, "completions.jsonl") for version in versions(row)}
    assert sorted(seen) == [(1, 0), (3, 0), (5, 0), (7, 2), (9, 4)]
    assert len(logged(first, "wait_time/sampler")) == len(logged(first, "wait_time/trainer")) == 5
    assert_identical(hf_tensors(last(first)), hf_tensors(last(second)))


@STYLES
@slow
def test_the_loss_of_all_servers_saves_and_loses_no_prompt(style, configure):
    whole, broken = (configure(name, 1, **SERVER | style) for name in "ab")
    errors = errors_of(whole, (broken, {"SERVERS_DIE_AT": "2"}), broken, prepare=use_stand_in)

    assert errors[::2] == [None, None] and errors[1].startswith("No server is left. Stopped after step 3 of 6.")
    assert trained_prompts(broken) == trained_prompts(whole)


@STYLES
@slow
def test_a_long_tail_is_dropped_and_its_prompt_is_sampled_again(style, configure):
    flags = SERVER | style | {"in_flight_updates": True, "train_iters": 12, "save_steps": 1}
    whole = configure("a", 2, **flags)
    resume = {"resume_from_checkpoint": str(Path(whole.output_dir, "checkpoint-2"))}
    resumed, scheduled = (
        configure("b", 2, **flags | resume),
        configure("c", 0, **flags | resume | {"in_flight_updates": False}),
    )
    refused = configure("d", None, **flags | resume | {"in_flight_updates": False})
    run(whole, prepare=functools.partial(use_stand_in, tail=True))
    errors = errors_of(resumed, scheduled, refused, prepare=use_stand_in)

    assert errors[:2] == [None, None] and "it has trained on prompts out of order" in errors[2]
    assert sum(logged(whole, "staleness/dropped_groups")) >= 1 and max(logged(whole, "staleness/max")) <= 2
    rows = lines(whole, "completions.jsonl")
    for row in rows:
        assert [version for version, count in row["weight_versions"] for _ in range(count)] == versions(row)
    assert any(len(row["weight_versions"]) > 1 for row in rows)
    for config in whole, resumed, scheduled:
        assert len(trained_prompts(config)) == len(set(trained_prompts(config))) == 24


@pytest.mark.parametrize(
    ("shares", "ending"),
    [
        ({"sampling": 0.4, "rewards": 0.0, "weights": 0.02}, "Give the sampler more devices."),
        ({"sampling": 0.0, "rewards": 0.05, "weights": 0.5}, "Give the trainer more devices."),
        ({"sampling": 0.1, "rewards": 0.3, "weights": 0.5}, "before either side gets more devices."),
        ({"sampling": 0.02, "rewards": 0.0, "weights": 0.05}, "balanced."),
        ({"sampling": 0.0, "rewards": 0.5}, "make those faster."),
    ],
)
def test_the_advice_names_the_side_that_is_waited_for(shares, ending):
    assert advice(shares).endswith(ending)
