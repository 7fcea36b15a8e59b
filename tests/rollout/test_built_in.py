"""The built-in sampler against transformers, and in every layout against one rank."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from swift_megatron.errors import RunError
from swift_megatron.rollout.interface import SamplingParams
from tests.rollout import built_in_ranks
from tests.rollout.built_in_ranks import generate, make_requests, on_ranks, token_lists
from tests.rollout.recorded_graphs import generate_with_recorded_graphs
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed

REQUESTS = make_requests(lengths=[11, 1, 5, 16, 3], counts=[4, 3, 1, 5, 4])
# Many end tokens, so that answers end at all lengths and others take their rows.
WARM = SamplingParams(max_tokens=10, eos_ids=tuple(range(3, 10)), vocab_size=50, temperature=0.6)
GREEDY = SamplingParams(max_tokens=14, eos_ids=(3, 7), vocab_size=50, temperature=0)
JOBS = [(REQUESTS, WARM, 5), (REQUESTS[:1], dataclasses.replace(WARM, top_p=0.9), 64), (REQUESTS[2:3], WARM, 1)]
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
    "family", ["llama", "mistral", "qwen3_moe", *map(slow, ["qwen2", "qwen3", "mixtral", "qwen2_moe"])]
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


@pytest.mark.parametrize("groups", [1, 2])
def test_few_rows_of_a_model_wide_enough_for_transposed_products_match_transformers(groups, tiny_model):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_key_value_heads": groups}
    folder = tiny_model(head_dim=64, initializer_range=0.05, **shape)
    for (requests, params, _), answers in zip(JOBS, generate(folder, JOBS), strict=True):
        assert_logprobs_match(folder, requests, params, answers)


def test_any_end_token_stops_and_a_cut_answer_gains_none(tiny_model):
    completions = [completion for group in one_rank(tiny_model("llama"))[0] for completion in group]
    for completion in completions:
        ends = np.isin(completion.tokens, WARM.eos_ids)
        assert not ends[:-1].any()
        assert completion.truncated == (not ends[-1])
        assert len(completion.tokens) == WARM.max_tokens or not completion.truncated
    assert any(completion.truncated for completion in completions)
    assert len({completion.tokens[-1] for completion in completions if not completion.truncated}) > 1


def test_draws_depend_on_the_seed_and_not_on_the_batch(tiny_model):
    reseeded = [dataclasses.replace(request, seed=request.seed + 100) for request in REQUESTS]
    jobs = [(REQUESTS, WARM, 1), (REQUESTS[::-1], WARM, 64), (reseeded, WARM, 64), ([], WARM, 4)]
    alone, backwards, other, empty = map(token_lists, generate(tiny_model("llama"), jobs))
    assert alone == backwards[::-1] == token_lists(one_rank(tiny_model("llama"))[0])
    assert all(group != other_group for group, other_group in zip(alone, other, strict=True))
    long_answers = [tuple(answer) for group in alone for answer in group if len(answer) > 3]
    assert len(set(long_answers)) == len(long_answers) > len(REQUESTS)
    assert empty == []


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"tp": 2, "sp": True}),
        ("llama", {"pp": 2, "vpp": 2}),
        ("llama", {"cp": 2}),
        ("qwen3_moe", {"ep": 2}),
        slow("llama", {"tp": 2}),
        slow("llama", {"dp": 4}),
        slow("llama", {"pp": 3}),
        slow("mistral", {"pp": 2, "decoder_first_pipeline_num_layers": 1}),
        slow("qwen3", {"tp": 2, "sp": True, "pp": 2}),
        slow("qwen3_moe", {"ep": 2, "pp": 2, "vpp": 2}),
        slow("qwen2_moe", {"tp": 2, "sp": True, "ep": 2, "etp": 2}),
        slow("mixtral", {"etp": 2, "cp": 2}),
    ],
    ids=str,
)
def test_every_layout_draws_what_one_rank_draws(tiny_model, family, layout):
    folder = tiny_model(family)
    results = generate(folder, JOBS, **layout)
    assert list(map(token_lists, results)) == list(map(token_lists, one_rank(folder)))
    for (requests, params, _), groups in zip(JOBS, results, strict=True):
        assert_logprobs_match(folder, requests, params, groups)


def test_padded_and_unknown_ids_are_never_drawn(tiny_model):
    folder, requests = tiny_model("llama", vocab_size=101), make_requests([2, 3], [32, 32])
    hot = SamplingParams(max_tokens=24, eos_ids=(), vocab_size=101, temperature=50.0)
    jobs = [(requests, hot, 64), (requests, dataclasses.replace(hot, vocab_size=98), 64)]
    for (_, params, _), groups in zip(jobs, generate(folder, jobs, tp=2), strict=True):
        assert np.unique(token_lists(groups)).tolist() == list(range(params.vocab_size))
        assert_logprobs_match(folder, [dataclasses.replace(requests[0], count=2)], params, [groups[0][:2]])


def test_a_prompt_is_read_once_and_a_finished_answer_costs_nothing(tiny_model):
    [(groups, sizes)] = on_ranks(built_in_ranks.tokens_read, tiny_model("llama"), REQUESTS, WARM, 3)
    answers = [answer for group in token_lists(groups) for answer in group]
    assert sum(sizes) == sum(len(request.prompt) for request in REQUESTS) + sum(len(each) - 1 for each in answers)


def test_replicas_share_a_lone_group(tiny_model):
    endless = dataclasses.replace(WARM, eos_ids=())
    for _, sizes in on_ranks(built_in_ranks.tokens_read, tiny_model("llama"), REQUESTS[:1], endless, 64, dp=2):
        assert sizes == [len(REQUESTS[0].prompt)] + [REQUESTS[0].count // 2] * (WARM.max_tokens - 1)


def test_diverged_weights_stop_the_run(tiny_model):
    with pytest.raises(RunError, match="not a finite number"):
        on_ranks(built_in_ranks.generate_after_divergence, tiny_model("llama"), *JOBS[1][:2])


LORA = {"tuner_type": "lora", "target_modules": ["all-linear", "lm_head"]}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {}),
        ("llama", LORA),
        slow("qwen3", {"tp": 2, "sp": True, **LORA}),
        slow("mistral", {"pp": 2, "recompute_granularity": "full"}),
        slow("llama", {"cp": 2, "overlap_grad_reduce": True, "overlap_param_gather": True}),
        slow("qwen2_moe", {"ep": 2}),
    ],
    ids=str,
)
def test_log_probs_follow_the_trainer_at_a_high_learning_rate(tiny_model, dataset, family, flags):
    config = make_config("sft", tiny_model(family), dataset("sft"), lr=0.02, **flags)
    steps = run_ranks(ranks_needed(config), built_in_ranks.logprobs_while_training, config, REQUESTS, WARM)[0]
    for sampled, trained, _ in steps:
        np.testing.assert_allclose(sampled, trained, rtol=0, atol=1e-4)
    # A sampler that kept the first step's weights would be this far off.
    assert np.abs(steps[-1][2] - steps[0][2]).max() > 0.1


# About ten units in the last place of a logit near 4.
HALF_PRECISION = [("bfloat16", 0.15), ("float16", 0.02)]


@pytest.mark.parametrize(("dtype", "tolerance"), HALF_PRECISION)
def test_half_precision_stays_near_float32(tiny_model, dtype, tolerance):
    [groups] = generate(tiny_model("mistral"), JOBS[:1], torch_dtype=dtype)
    assert_logprobs_match(tiny_model("mistral"), REQUESTS, WARM, groups, tolerance)


@pytest.mark.parametrize("layout", [{}, slow({"pp": 2, "vpp": 2})], ids=str)
def test_replayed_passes_draw_what_eager_ones_draw(tiny_model, layout):
    folder = tiny_model("mistral")
    results, replays = on_ranks(generate_with_recorded_graphs, folder, JOBS, **layout)[0]
    assert replays > WARM.max_tokens
    assert list(map(token_lists, results)) == list(map(token_lists, one_rank(folder)))
    assert_logprobs_match(folder, REQUESTS, WARM, results[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), *HALF_PRECISION])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_log_probs_from_cuda_graphs_match_transformers(tiny_model, family, dtype, tolerance):
    # Long enough to outgrow the first bucket.
    jobs = [*JOBS, (REQUESTS[:1], dataclasses.replace(WARM, max_tokens=300, eos_ids=()), 3)]
    results = generate(tiny_model(family), jobs, cuda=True, torch_dtype=dtype)
    for (requests, params, _), groups in zip(jobs, results, strict=True):
        assert_logprobs_match(tiny_model(family), requests, params, groups, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_moe", {}), ("llama", {"tp": 2, "sp": True}), ("llama", {"pp": 2, "vpp": 2}), ("qwen3_moe", {"ep": 2})],
    ids=str,
)
def test_layouts_on_gpus_draw_what_a_cpu_draws(tiny_model, family, layout):
    if layout and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    results = generate(tiny_model(family), JOBS, cuda=True, **layout)
    assert list(map(token_lists, results)) == list(map(token_lists, one_rank(tiny_model(family))))
