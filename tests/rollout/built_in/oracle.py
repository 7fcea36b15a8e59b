"""Requests that the built-in sampler's tests share, and what transformers and one CPU rank make of them."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from swift_megatron.rollout.engines.interface import SamplingParams
from tests.rollout.built_in.built_in_ranks import generate, logprobs_while_training, make_requests
from tests.support.ranks import run_ranks
from tests.support.training import ranks_needed

REQUESTS = make_requests(lengths=[11, 1, 5, 16, 3], counts=[4, 3, 1, 5, 4])
# Many end tokens, so that completions end at all lengths and others take their rows.
WARM = SamplingParams(max_tokens=10, eos_ids=tuple(range(3, 10)), vocab_size=50, temperature=0.6)
GREEDY = SamplingParams(max_tokens=14, eos_ids=(3, 7), vocab_size=50, temperature=0)
JOBS = [(REQUESTS, WARM, 5), (REQUESTS[:1], dataclasses.replace(WARM, top_p=0.9), 64), (REQUESTS[2:3], WARM, 1)]
LORA = {"tuner_type": "lora", "target_modules": ["all-linear", "lm_head"]}
# About ten units in the last place of a logit near 4.
HALF_PRECISION = [("bfloat16", 0.15), ("float16", 0.02)]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@functools.cache
def one_rank(folder):
    return generate(folder, JOBS)


@torch.no_grad()
def assert_logprobs_match(folder, requests, params, groups, tolerance=1e-4):
    assert [len(group) for group in groups] == [request.count for request in requests]
    for request, group in zip(requests, groups, strict=True):
        for completion in group:
            ids = torch.from_numpy(np.concatenate([request.prompt, completion.tokens])).long()
            logits = oracle(folder)(ids[None]).logits[0, len(request.prompt) - 1 : -1] / (params.temperature or 1)
            expected = logits.double().log_softmax(-1).gather(1, ids[len(request.prompt) :, None])[:, 0]
            np.testing.assert_allclose(completion.logprobs, expected, rtol=0, atol=tolerance)


def assert_follows_training(config, rollouts, dp=1, cuda=False):
    """Sample `rollouts` in turn, one after each step. Returns how many graphs each captured."""
    steps = run_ranks(ranks_needed(config, dp), logprobs_while_training, config, rollouts, WARM, cuda=cuda)[0]
    sampled, trained, first_rollout, captures = zip(*steps, strict=True)
    np.testing.assert_allclose(np.concatenate(sampled), np.concatenate(trained), rtol=0, atol=1e-4)
    # A sampler that kept the first step's weights would be this far off.
    assert np.abs(first_rollout[-1] - first_rollout[0]).max() > 0.1
    return captures
