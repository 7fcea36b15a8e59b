"""The built-in sampler's scheduling and its choice of graph shapes, without a model."""

import dataclasses

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.rollout.engines.built_in.scheduler import PREFILL_TOKENS, DecodeBatch, partition
from swift_megatron.rollout.engines.built_in.shapes import DecodeShape, buckets, smallest_bucket
from swift_megatron.rollout.engines.interface import Request, SamplingParams

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
PARAMS = SamplingParams(max_tokens=9, eos_ids=(0,), vocab_size=37)
REQUESTS = st.lists(
    st.builds(Request, st.integers(1, 5000).map(lambda n: np.zeros(n, np.int32)), st.integers(1, 9), st.just(0)),
    min_size=1,
    max_size=8,
)


@seeded
@given(REQUESTS, st.integers(1, 20))
def test_each_completion_has_one_replica_and_groups_split_only_for_idle_replicas(requests, replicas):
    parts = partition(requests, replicas)
    shares = [share for own in parts for share in own]
    assert sorted((share.index, member) for share in shares for member in share.members) == [
        (index, member) for index, request in enumerate(requests) for member in range(request.count)
    ]
    assert len(shares) <= max(len(requests), replicas)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert all(parts) or any(request.count < -(-replicas // len(requests)) for request in requests)


def scripted(seed, index, member):
    """The tokens that a model would give one completion, on past any end."""
    return np.random.default_rng([seed, index, member]).integers(0, 6, 3 * PARAMS.max_tokens)


def until_five_five(tokens):
    return next((end for end in range(2, len(tokens) + 1) if list(tokens[end - 2 : end]) == [5, 5]), None)


def ending(script, params):
    """The tokens of a completion, and whether it stopped before the limit cut it."""
    for end in range(1, params.max_tokens + 1):
        if script[end - 1] in params.eos_ids or (params.stop_length and params.stop_length(script[:end])):
            return script[:end].tolist(), True
    return script[: params.max_tokens].tolist(), False


def run_round(planned, seed, cached, prompts):
    """Does what the device does, and checks that every row finds its own prompt and earlier tokens in the cache."""
    first = []
    for prefill in planned.prefills:
        assert len(prefill.slots) == 1 or sum(prefill.lengths) <= PREFILL_TOKENS
        assert prefill.completions[: len(prefill.rows)] == planned.running[prefill.rows.start : prefill.rows.stop]
        for share, slot in prefill.slots.items():
            prompts[slot] = [share.index] * len(share.request.prompt)
        first += [scripted(seed, each.share.index, each.member)[0] for each in prefill.completions]
    decoded = np.zeros((len(planned.running), planned.steps))
    for row, each in enumerate(planned.running):
        length, start = len(each.share.request.prompt), each.length_before_decode
        assert prompts[planned.slots[each.share]][:length] == [each.share.index] * length
        assert cached[row][: start - 1] == [each] * (start - 1)
        cached[row] = [each] * (start - 1 + planned.steps)
        decoded[row] = scripted(seed, each.share.index, each.member)[start : start + planned.steps]
    return np.array([first, first]), np.array([decoded, decoded])


@seeded
@given(REQUESTS, st.integers(1, 20), st.sampled_from([1, 2, 5, 16]), st.booleans(), st.integers(0, 100))
def test_a_batch_stays_full_and_ends_alike_however_seldom_the_host_reads(requests, limit, max_steps, stop_word, seed):
    params = dataclasses.replace(PARAMS, stop_length=until_five_five if stop_word else None)
    [shares] = partition(requests, 1)
    batch = DecodeBatch(shares, limit, params)
    shapes = buckets(batch.limit.padded(2), batch.limit.prompts, 2)
    cached, prompts, read, started = [[]] * batch.limit.rows, [[]] * batch.limit.prompts, [], 0
    while (size := (planned := batch.plan(max_steps)).size()).passes:
        read += [share for prefill in planned.prefills for share in prefill.slots]
        started += sum(len(prefill.completions) for prefill in planned.prefills)
        assert len(planned.running) == min(limit, started - len(batch.finished))
        assert max_steps > 1 or size.passes == 1
        if size.prefills < max_steps:
            assert size.rows == limit or len(read) == len(shares) or len(planned.slots) == batch.limit.prompts
        if size.steps:
            shape = size.decode_shape(params.max_tokens)
            assert batch.limit.padded(2).holds(smallest_bucket(shape, shapes))
        moves = batch.record(planned, *run_round(planned, seed, cached, prompts))
        for stored, copies in zip((cached, prompts), moves, strict=True):
            for source, target, length in copies:
                stored[target] = stored[source][:length]
    assert read == shares
    assert len(set(batch.finished)) == len(batch.finished) == sum(request.count for request in requests)
    for each in batch.finished:
        assert (each.tokens, each.stopped) == ending(scripted(seed, each.share.index, each.member), params)
        assert each.logprobs == each.tokens


def test_few_buckets_follow_a_draining_batch_closely():
    capacity = DecodeShape(rows=64, prompts=8, width=8, prompt_length=512, completion_length=2048)
    shapes = buckets(capacity, prompts=8, row_multiple=1)
    assert len(shapes) == 16
    for step in range(2048):
        shape = DecodeShape(64 - step // 32, 8 - step // 256, 8 - step // 256, 500 - step // 9, step + 1)
        bucket = smallest_bucket(shape, shapes)
        assert bucket.rows < max(9, 2 * shape.rows)
        assert bucket.completion_length < max(257, 2 * shape.completion_length)


def test_slots_that_another_rollout_needed_are_not_read():
    capacity = DecodeShape(rows=64, prompts=64, width=8, prompt_length=256, completion_length=256)
    assert max(bucket.prompts for bucket in buckets(capacity, prompts=7, row_multiple=1)) == 8
