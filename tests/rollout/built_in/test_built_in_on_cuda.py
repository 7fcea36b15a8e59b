"""The built-in sampler's CUDA branch: what it samples, how often the host waits, and when it captures graphs."""

import dataclasses
import functools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from swift_megatron.rollout.engines.interface import SamplingParams
from tests.rollout.built_in import built_in_ranks
from tests.rollout.built_in.built_in_ranks import generate, make_requests, on_ranks, through_second_even_id, token_lists
from tests.rollout.built_in.oracle import (
    HALF_PRECISION,
    LORA,
    REQUESTS,
    WARM,
    assert_follows_training,
    assert_logprobs_match,
    slow,
)
from tests.support.training import make_config

pytestmark = pytest.mark.gpu

# Completions end in the middle of a round, outlast several, and reach the limit.
LONG = dataclasses.replace(WARM, max_tokens=40, eos_ids=(3, 4))
OTHER_PROMPTS = make_requests(lengths=[2, 29, 7, 9, 21], counts=[request.count for request in REQUESTS], seed=7)
PLAIN = [(REQUESTS, LONG), (OTHER_PROMPTS, LONG)]
FILTERED = [
    (REQUESTS, dataclasses.replace(LONG, top_k=9, top_p=0.9, repetition_penalty=1.3)),
    (REQUESTS[:2], dataclasses.replace(LONG, top_p=0.8, max_tokens=20)),
    (REQUESTS[2:], dataclasses.replace(LONG, temperature=0, repetition_penalty=1.5)),
    (REQUESTS, dataclasses.replace(LONG, stop_length=through_second_even_id)),
    (REQUESTS[2:3], LONG),
    (REQUESTS, dataclasses.replace(LONG, max_tokens=1)),
]
ROLLOUTS = {"plain": PLAIN, "filtered": FILTERED}
TP_SP = {"tp": 2, "sp": True}


@functools.cache
def on_a_cpu(folder, rollouts):
    return generate(folder, [(requests, params, 64) for requests, params in ROLLOUTS[rollouts]])


def assert_same_samples(counted, expected):
    for result, groups in zip(counted, expected, strict=True):
        assert token_lists(result.groups) == token_lists(groups)
        for completion, wanted in zip(sum(result.groups, []), sum(groups, []), strict=True):
            assert completion.truncated == wanted.truncated
            np.testing.assert_allclose(completion.logprobs, wanted.logprobs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "layout", "rollouts"),
    [
        ("llama", {}, "filtered"),
        slow("llama", TP_SP, "plain"),
        slow("llama", {"pp": 2}, "plain"),
        ("qwen3_moe", {"ep": 2}, "plain"),
        slow("qwen3_moe", {}, "plain"),
        slow("mistral", {}, "plain"),
        slow("gemma3_text", {}, "plain"),
        slow("llama", {"tp": 2}, "filtered"),
        slow("llama", {"pp": 3}, "plain"),
        slow("qwen3", {"pp": 2, "vpp": 2, **TP_SP}, "filtered"),
        slow("qwen3_moe", {"ep": 2, "pp": 2, "vpp": 2}, "filtered"),
        slow("qwen2_moe", {"ep": 2, "etp": 2, **TP_SP}, "plain"),
        slow("qwen2_moe", TP_SP, "plain"),
        slow("mixtral", {"etp": 2, "cp": 2}, "plain"),
    ],
    ids=str,
)
@pytest.mark.medium
def test_graphs_sample_what_a_cpu_samples(tiny_model, family, layout, rollouts):
    folder = tiny_model(family, num_hidden_layers=max(2, layout.get("pp", 1) * layout.get("vpp", 1)))
    for counted in on_ranks(built_in_ranks.count_rollouts, folder, ROLLOUTS[rollouts], 6, cuda=True, **layout):
        assert_same_samples(counted, on_a_cpu(folder, rollouts))
        # A warm-up or a capture would have run a decode step's Python too.
        assert rollouts != "plain" or counted[1].eager_steps == 0
    assert_logprobs_match(folder, *ROLLOUTS[rollouts][0], counted[0].groups)


@pytest.mark.slow
@pytest.mark.parametrize("kept_share", [1, 0])
@pytest.mark.parametrize(
    ("family", "layout"),
    [("mistral", {"pp": 2, "vpp": 2}), ("qwen3_moe", {"ep": 2}), ("qwen3_5_text", {"pp": 2, "vpp": 2})],
    ids=str,
)
def test_a_cache_grows_for_longer_prompts_and_a_large_one_is_not_kept(tiny_model, family, layout, kept_share):
    folder, function = tiny_model(family), built_in_ranks.count_rollouts_in_miniature
    for counted in on_ranks(function, folder, PLAIN * 2, 8, kept_share, cuda=True, **layout):
        assert_same_samples(counted, on_a_cpu(folder, "plain") * 2)
        assert [each.eager_steps > 0 for each in counted] == [True, True, not kept_share, not kept_share]


@pytest.mark.parametrize(
    ("family", "dp", "flags"),
    [
        ("llama", 1, {}),
        slow("qwen3", 1, TP_SP),
        slow("qwen3", 1, TP_SP | LORA),
        slow("llama", 2, {"overlap_grad_reduce": True, "overlap_param_gather": True}),
        slow("llama", 2, {"overlap_grad_reduce": True, "overlap_param_gather": True, **LORA}),
        slow("mistral", 1, {"pp": 2, "recompute_granularity": "full"}),
        slow("qwen2_moe", 1, {"ep": 2}),
        slow("qwen3_moe", 1, {"ep": 2, **LORA}),
    ],
    ids=str,
)
@pytest.mark.medium
def test_later_rollouts_capture_nothing_and_follow_the_new_weights(tiny_model, dataset, family, dp, flags):
    config = make_config(
        "sft", tiny_model(family, num_hidden_layers=2), dataset("sft"), lr=0.02, train_iters=2, **flags
    )
    first, second = assert_follows_training(config, [REQUESTS[:3], OTHER_PROMPTS[:3]], dp, cuda="emulated")
    assert first > 0
    assert second == 0


@pytest.mark.parametrize(
    ("family", "replicas", "layout"),
    [
        ("llama", 1, {}),
        slow("llama", 2, {}),
        slow("llama", 1, {"tp": 2}),
        slow("llama", 1, TP_SP),
        slow("llama", 1, {"pp": 4}),
        slow("llama", 1, {"pp": 2, "vpp": 2}),
        slow("qwen3_moe", 1, {}),
        slow("qwen3_moe", 2, {"ep": 2}),
        slow("qwen3_moe", 2, {"ep": 2, "pp": 2}),
        slow("qwen2_moe", 2, {"ep": 2, "etp": 2, **TP_SP}),
    ],
    ids=str,
)
def test_the_host_waits_at_most_once_for_every_eight_tokens(tiny_model, family, replicas, layout):
    # About one id in 100 ends a completion, so rows are refilled in about half the rounds.
    params = SamplingParams(128, eos_ids=(3,), vocab_size=101, temperature=5.0, top_k=95, repetition_penalty=1.1)
    lengths = [5, 9, 3, 12] * (3 * replicas + layout.get("pp", 1) // 2)
    rollout, rows = (make_requests(lengths, [2] * len(lengths)), params), 4
    folder = tiny_model(family, vocab_size=101, num_hidden_layers=4 if "pp" in layout else 1)
    flags = layout | {"torch_dtype": "bfloat16", "dp": replicas, "cuda": "emulated"}
    for [result] in on_ranks(built_in_ranks.count_rollouts, folder, [rollout], rows, **flags):
        # A token is one step of all the rows. Steps past a completion's end earn nothing.
        tokens = sum(len(each.tokens) for group in result.groups for each in group) / (replicas * rows)
        assert 0 < result.counts.syncs.total() <= tokens / 8, result.counts.syncs


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), *HALF_PRECISION])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_log_probs_of_long_completions_match_transformers(tiny_model, family, dtype, tolerance):
    # Long enough to outgrow the first bucket.
    jobs = [(REQUESTS, WARM, 5), (make_requests([11], [2]), dataclasses.replace(WARM, max_tokens=512, eos_ids=()), 2)]
    results = generate(tiny_model(family), jobs, cuda=True, torch_dtype=dtype)
    for (requests, params, _), groups in zip(jobs, results, strict=True):
        assert_logprobs_match(tiny_model(family), requests, params, groups, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_compiled_steps_trace_whole_and_sample_alike(tiny_model, family):
    folder = tiny_model(family, num_hidden_layers=2)
    [(counted, graph_breaks)] = on_ranks(built_in_ranks.count_traced_rollouts, folder, FILTERED[:2], 6, cuda=True)
    assert_same_samples(counted, on_a_cpu(folder, "filtered")[:2])
    assert not graph_breaks


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda, reason="needs torch's CUDA build, as `make test-versions` has")
def test_inductor_builds_each_function_for_an_h100_and_top_p_copies_no_probabilities():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.rollout.built_in.inductor"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    report = json.loads(result.stdout.splitlines()[-1])
    assert all(kernels > 0 for kernels, _ in report.values())
    assert report["_raise_cutoff"][1] < 1 << 20 and report["_with_log_probs"][1] < 1 << 20
