"""The built-in sampler against transformers, and in every layout against one rank."""

import dataclasses

import numpy as np
import pytest
import torch

from swift_megatron.errors import RunError
from swift_megatron.rollout.engines.interface import SamplingParams
from tests.rollout.built_in import built_in_ranks
from tests.rollout.built_in.built_in_ranks import generate, make_requests, on_ranks, through_second_even_id, token_lists
from tests.rollout.built_in.oracle import (
    GREEDY,
    HALF_PRECISION,
    JOBS,
    LORA,
    REQUESTS,
    WARM,
    assert_follows_training,
    assert_logprobs_match,
    one_rank,
    oracle,
    slow,
)
from tests.support.training import make_config


def transformers_greedy(folder, request, params):
    model, prompt = oracle(folder), torch.from_numpy(request.prompt).long()[None]
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=params.max_tokens,
        eos_token_id=list(params.eos_ids),
        pad_token_id=0,
        repetition_penalty=params.repetition_penalty,
        suppress_tokens=list(range(params.vocab_size, model.config.vocab_size)),
    )
    return output[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize(
    "family", ["mistral", *map(slow, ["llama", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe", "gemma3_text"])]
)
def test_greedy_output_equals_transformers_generate(tiny_model, family):
    folder = tiny_model(family)
    jobs = [(REQUESTS, GREEDY, 6), (REQUESTS, dataclasses.replace(GREEDY, repetition_penalty=1.5), 64)]
    for (requests, params, _), groups in zip(jobs, generate(folder, jobs), strict=True):
        expected = [[transformers_greedy(folder, request, params)] * request.count for request in requests]
        assert token_lists(groups) == expected
        assert_logprobs_match(folder, requests, params, groups)


def test_log_probs_are_those_of_the_whole_vocabulary_after_temperature(tiny_model):
    for (requests, params, _), groups in zip(JOBS, one_rank(tiny_model("llama")), strict=True):
        assert_logprobs_match(tiny_model("llama"), requests, params, groups)


@pytest.mark.parametrize("groups", [1, slow(2)])
def test_few_rows_of_a_model_wide_enough_for_transposed_products_match_transformers(groups, tiny_model):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_key_value_heads": groups}
    folder = tiny_model(head_dim=64, initializer_range=0.05, **shape)
    for (requests, params, _), completions in zip(JOBS, generate(folder, JOBS), strict=True):
        assert_logprobs_match(folder, requests, params, completions)


def test_any_end_token_stops_and_a_cut_completion_gains_none(tiny_model):
    completions = [completion for group in one_rank(tiny_model("llama"))[0] for completion in group]
    for completion in completions:
        ends = np.isin(completion.tokens, WARM.eos_ids)
        assert not ends[:-1].any()
        assert completion.truncated == (not ends[-1])
        assert len(completion.tokens) == WARM.max_tokens or not completion.truncated
    assert any(completion.truncated for completion in completions)
    assert len({completion.tokens[-1] for completion in completions if not completion.truncated}) > 1


def test_samples_depend_on_the_seed_and_not_on_the_batch(tiny_model):
    reseeded = [dataclasses.replace(request, seed=request.seed + 100) for request in REQUESTS]
    jobs = [(REQUESTS, WARM, 1), (REQUESTS[::-1], WARM, 64), (reseeded, WARM, 64), ([], WARM, 4)]
    alone, backwards, other, empty = map(token_lists, generate(tiny_model("llama"), jobs))
    assert alone == backwards[::-1] == token_lists(one_rank(tiny_model("llama"))[0])
    assert all(group != other_group for group, other_group in zip(alone, other, strict=True))
    long_completions = [tuple(completion) for group in alone for completion in group if len(completion) > 3]
    assert len(set(long_completions)) == len(long_completions) > len(REQUESTS)
    assert empty == []


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"pp": 2, "vpp": 2}),
        ("qwen3_moe", {"ep": 2}),
        slow("llama", {"tp": 2}),
        slow("llama", {"tp": 2, "sp": True}),
        slow("llama", {"cp": 2}),
        slow("llama", {"dp": 4}),
        slow("llama", {"pp": 3}),
        slow("mistral", {"pp": 2, "decoder_first_pipeline_num_layers": 1}),
        slow("qwen3", {"tp": 2, "sp": True, "pp": 2}),
        slow("qwen3_moe", {"ep": 2, "pp": 2, "vpp": 2}),
        slow("qwen2_moe", {"tp": 2, "sp": True, "ep": 2, "etp": 2}),
        slow("mixtral", {"etp": 2, "cp": 2}),
        slow("gemma3_text", {"tp": 2, "sp": True, "pp": 2}),
        slow("qwen3_5_text", {"pp": 2}),
        slow("qwen3_5_moe_text", {"ep": 2}),
    ],
    ids=str,
)
@pytest.mark.medium
def test_every_layout_samples_what_one_rank_samples(tiny_model, family, layout):
    folder = tiny_model(family)
    results = generate(folder, JOBS, **layout)
    assert list(map(token_lists, results)) == list(map(token_lists, one_rank(folder)))
    for (requests, params, _), groups in zip(JOBS, results, strict=True):
        assert_logprobs_match(folder, requests, params, groups)


@pytest.mark.slow
def test_padded_and_unknown_ids_are_never_sampled(tiny_model):
    folder, requests = tiny_model("llama", vocab_size=101), make_requests([2, 3], [32, 32])
    hot = SamplingParams(max_tokens=24, eos_ids=(), vocab_size=101, temperature=50.0)
    jobs = [(requests, hot, 64), (requests, dataclasses.replace(hot, vocab_size=98), 64)]
    for (_, params, _), groups in zip(jobs, generate(folder, jobs, tp=2), strict=True):
        assert np.unique(token_lists(groups)).tolist() == list(range(params.vocab_size))
        assert_logprobs_match(folder, [dataclasses.replace(requests[0], count=2)], params, [groups[0][:2]])


def test_a_prompt_is_read_once_and_a_finished_completion_costs_nothing(tiny_model):
    [(groups, sizes)] = on_ranks(built_in_ranks.tokens_read, tiny_model("llama"), REQUESTS, WARM, 3)
    completions = [completion for group in token_lists(groups) for completion in group]
    assert sum(sizes) == sum(len(request.prompt) for request in REQUESTS) + sum(len(each) - 1 for each in completions)


def test_replicas_share_a_lone_group(tiny_model):
    endless = dataclasses.replace(WARM, eos_ids=())
    for _, sizes in on_ranks(built_in_ranks.tokens_read, tiny_model("llama"), REQUESTS[:1], endless, 64, dp=2):
        assert sizes == [len(REQUESTS[0].prompt)] + [REQUESTS[0].count // 2] * (WARM.max_tokens - 1)


def test_a_stop_word_ends_a_completion_and_its_decoding(tiny_model):
    params = dataclasses.replace(WARM, stop_length=through_second_even_id)
    [(groups, sizes)] = on_ranks(built_in_ranks.tokens_read, tiny_model("llama"), REQUESTS, params, 3)
    whole = [each for group in one_rank(tiny_model("llama"))[0] for each in group]
    expected = [params.cut(each) for each in whole]
    assert [(each.tokens.tolist(), each.truncated) for group in groups for each in group] == [
        (each.tokens.tolist(), each.truncated) for each in expected
    ]
    decoded = sum(sizes) - sum(len(request.prompt) for request in REQUESTS)
    assert decoded == sum(len(each.tokens) - 1 for each in expected) < sum(len(each.tokens) - 1 for each in whole)


def test_diverged_weights_stop_the_run(tiny_model):
    with pytest.raises(RunError, match="not a finite number"):
        on_ranks(built_in_ranks.generate_after_divergence, tiny_model("llama"), *JOBS[1][:2])


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", LORA),
        slow("llama", {}),
        slow("qwen3", {"tp": 2, "sp": True, **LORA}),
        slow("mistral", {"pp": 2, "recompute_granularity": "full"}),
        slow("llama", {"cp": 2, "overlap_grad_reduce": True, "overlap_param_gather": True}),
        slow("qwen2_moe", {"ep": 2}),
        slow("gemma3_text", LORA),
    ],
    ids=str,
)
@pytest.mark.medium
def test_log_probs_follow_the_trainer_at_a_high_learning_rate(tiny_model, dataset, family, flags):
    assert_follows_training(make_config("sft", tiny_model(family), dataset("sft"), lr=0.02, **flags), [REQUESTS])


@pytest.mark.parametrize(("dtype", "tolerance"), [HALF_PRECISION[0], slow(*HALF_PRECISION[1])])
def test_half_precision_stays_near_float32(tiny_model, dtype, tolerance):
    [groups] = generate(tiny_model("mistral"), JOBS[:1], torch_dtype=dtype)
    assert_logprobs_match(tiny_model("mistral"), REQUESTS, WARM, groups, tolerance)
