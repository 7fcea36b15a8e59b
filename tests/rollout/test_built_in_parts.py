"""The built-in sampler's draws, scheduling and choice of CUDA graphs, without a model."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process

from swift_megatron.rollout.built_in.cache import DecodeShape
from swift_megatron.rollout.built_in.draws import draw
from swift_megatron.rollout.built_in.graphs import bucket, uses_graphs
from swift_megatron.rollout.built_in.lanes import PREFILL_TOKENS, Answer, Lane, Prefill, Share, deal
from swift_megatron.rollout.interface import Request, SamplingParams

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
PARAMS = SamplingParams(max_tokens=6, eos_ids=(0,), vocab_size=37, temperature=0.7)
REQUESTS = st.lists(
    st.builds(Request, st.integers(1, 5000).map(lambda n: np.zeros(n, np.int32)), st.integers(1, 9), st.just(0)),
    min_size=1,
    max_size=8,
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 5},
        {"top_k": 1000},
        {"top_p": 0.8},
        {"top_p": 1e-6},
        {"repetition_penalty": 1.7},
        {"top_k": 12, "top_p": 0.9, "repetition_penalty": 0.6},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_samples(options):
    params, count = dataclasses.replace(PARAMS, **options), 2000
    logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    prompt, drawn = [int(logits[0, :37].argmax()), 4, 4], [2, 9]
    share = Share(0, Request(np.array(prompt, np.int32), count, 0), range(count))
    # Evenly spaced numbers, 1 included, give every token its probability to within one draw.
    answers = [Answer(share, n, np.array([0.5, 0.5, (n + 1) / count]), drawn) for n in range(count)]
    tokens, logprobs = draw(logits.expand(count, -1), answers, params)

    processors = [
        logits_process.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        logits_process.TemperatureLogitsWarper(params.temperature),
        logits_process.TopKLogitsWarper(params.top_k or 40),
        logits_process.TopPLogitsWarper(params.top_p),
    ]
    scores = logits_process.LogitsProcessorList(processors)(torch.tensor([prompt + drawn]), logits[:, :37].double())
    expected = scores.softmax(1)[0]
    assert (expected[tokens] > 0).all()
    torch.testing.assert_close(tokens.bincount(minlength=37).double() / count, expected, rtol=0, atol=1.01 / count)
    torch.testing.assert_close(logprobs, (logits[0] / params.temperature).log_softmax(0)[tokens])


@seeded
@given(REQUESTS, st.integers(1, 20))
def test_each_completion_is_dealt_once_and_groups_split_only_for_idle_replicas(requests, replicas):
    dealt = deal(requests, replicas)
    shares = [share for own in dealt for share in own]
    assert sorted((share.index, member) for share in shares for member in share.members) == [
        (index, member) for index, request in enumerate(requests) for member in range(request.count)
    ]
    assert len(shares) <= max(len(requests), replicas)
    assert max(map(len, dealt)) - min(map(len, dealt)) <= 1
    assert all(dealt) or any(request.count < -(-replicas // len(requests)) for request in requests)


@seeded
@given(REQUESTS, st.integers(1, 20), st.integers(0, 100))
def test_a_lane_stays_full_and_its_cache_follows_every_move(requests, limit, seed):
    [shares], rng = deal(requests, 1), np.random.default_rng(seed)
    lane = Lane(shares, limit, PARAMS)
    capacity = DecodeShape(lane.rows, lane.prompts, lane.width, lane.longest_prompt, PARAMS.max_tokens)
    rows, prompts, read, started = [None] * lane.rows, [None] * lane.prompts, [], 0
    while (step := lane.next_pass()).answers:
        if isinstance(step, Prefill):
            assert len(step.slots) == 1 or sum(len(share.request.prompt) for share in step.slots) <= PREFILL_TOKENS
            for share, slot in step.slots.items():
                prompts[slot] = share
            read += step.slots
            started += len(step.answers)
        else:
            assert len(step.answers) == min(limit, started - len(lane.finished))
            assert len(step.answers) == limit or len(read) == len(shares) or len(step.slots) == lane.prompts
            for row, answer in enumerate(step.answers):
                assert prompts[step.slots[answer.share]] is answer.share
                assert len(answer.tokens) == 1 or rows[row] is answer
                rows[row] = answer
            shape = DecodeShape.of(step, 1)
            sizes = np.array([dataclasses.astuple(each) for each in (shape, bucket(shape, capacity), capacity)])
            assert (np.diff(sizes, axis=0) >= 0).all()
        count = len(step.answers)
        moves = lane.record(step, rng.integers(0, 4, count).tolist(), [0.0] * count)
        for stored, copies in zip((rows, prompts), moves, strict=True):
            for source, target in copies:
                stored[target] = stored[source]
    assert read == shares
    assert len(set(lane.finished)) == len(lane.finished) == sum(request.count for request in requests)


def test_a_draining_batch_needs_few_graphs():
    capacity = DecodeShape(rows=64, prompts=8, width=8, prompt_length=500, answer_length=2048)
    shapes = [DecodeShape(64 - n // 32, 8 - n // 256, 8 - n // 256, 500 - n // 9, n + 1) for n in range(2048)]
    assert len({bucket(shape, capacity) for shape in shapes}) <= 10


@pytest.mark.parametrize(
    ("device", "changes", "expected"),
    [
        ("cuda", {}, True),
        ("cpu", {}, False),
        ("cuda", {"tensor_model_parallel_size": 2}, False),
        ("cuda", {"num_moe_experts": 8}, False),
        ("cuda", {"transformer_impl": "transformer_engine"}, False),
    ],
)
def test_graphs_are_used_only_where_a_pass_is_static(device, changes, expected):
    plain = {"tensor_model_parallel_size": 1, "num_moe_experts": None, "transformer_impl": "local"}
    assert uses_graphs(torch.device(device), SimpleNamespace(**plain | changes)) is expected
