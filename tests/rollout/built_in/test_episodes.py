"""The built-in sampler as an engine for episodes, against transformers and against single turns."""

import dataclasses

import numpy as np
import pytest

from swift_megatron.rollout.engines.built_in.prefix_cache import REWRITE_MARGIN
from swift_megatron.rollout.engines.interface import Request
from tests.rollout.built_in import episode_ranks
from tests.rollout.built_in.built_in_ranks import on_ranks, through_second_even_id
from tests.rollout.built_in.episode_ranks import GROUPS, MEMBERS, TURNS, anywhere, appended, without_reasoning
from tests.rollout.built_in.oracle import LORA, WARM, assert_logprobs_match, slow
from tests.support.ranks import run_ranks
from tests.support.shrunken import save_shrunken
from tests.support.training import make_config

FILTERED = dataclasses.replace(WARM, top_k=20, top_p=0.9, repetition_penalty=1.3, stop_length=through_second_even_id)
# With one or two rows the prefix cache holds as many texts, so most turns find theirs evicted.
JOBS = [(appended, WARM, 8), (without_reasoning, WARM, 8), (anywhere, FILTERED, 5), (appended, WARM, 2)]


def assert_turns_are_exact(folder, jobs, **layout):
    ranks, asked, sampled = on_ranks(episode_ranks.play_rollouts, folder, jobs, **layout), [], []
    for (history, params, _), rollouts in zip(jobs, zip(*ranks, strict=True), strict=True):
        turns, outputs = zip(*(pair for rollout in rollouts for pair in rollout.turns.values()), strict=True)
        assert len(turns) == GROUPS * MEMBERS * TURNS * (2 if history is anywhere else 1)
        assert_logprobs_match(
            folder, [Request(each.prompt, 1, 0) for each in turns], params, [[each] for each in outputs]
        )
        asked.append((turns, params))
        sampled.append(outputs)
    [alone] = on_ranks(episode_ranks.sample_single_turns, folder, asked)
    assert list(map(endings, sampled)) == list(map(endings, alone))


def endings(outputs):
    return [(each.tokens.tolist(), each.truncated) for each in outputs]


@pytest.mark.medium
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {}),
        ("qwen3_5_text", {}),
        slow("mistral", {}),
        slow("qwen3_moe", {"ep": 2}),
        slow("deepseek_v3", {}),
        slow("gpt_oss", {}),
        slow("gemma4_text", {"pp": 2}),
        slow("llama", {"pp": 2, "vpp": 2}),
        slow("llama", {"cp": 2}),
        slow("deepseek_v3", {"tp": 2, "sp": True}),
        slow("qwen3_5_text", {"tp": 2, "sp": True, "pp": 2}),
        slow("qwen3_moe", {"ep": 2, "pp": 2}),
    ],
    ids=str,
)
def test_every_turn_is_what_its_prompt_alone_gives(tiny_model, family, layout):
    assert_turns_are_exact(tiny_model(family), JOBS, **layout)


@pytest.mark.slow
def test_a_hosted_model_resumes_from_its_keys(tmp_path):
    assert_turns_are_exact(save_shrunken(tmp_path, "gpt_neox"), JOBS)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", {}), ("mistral", {"pp": 2}), ("qwen3_5_text", {}), ("qwen3_moe", {"ep": 2})],
    ids=str,
)
def test_graphs_sample_the_same_turns(tiny_model, family, layout):
    assert_turns_are_exact(tiny_model(family), JOBS[:3], cuda=True, **layout)


@pytest.mark.gpu
@pytest.mark.slow
def test_flash_attention_resumes_in_half_precision(tiny_model):
    folder = tiny_model("gemma3_text")
    [[rollout]] = on_ranks(episode_ranks.play_rollouts, folder, JOBS[1:2], cuda=True, torch_dtype="bfloat16")
    for request, output in rollout.turns.values():
        assert_logprobs_match(folder, [Request(request.prompt, 1, 0)], WARM, [[output]], tolerance=0.15)


@pytest.mark.slow
def test_the_recurrent_kernel_starts_from_the_snapshots(tiny_model):
    folder = tiny_model("qwen3_5_text")
    [[rollout]] = on_ranks(episode_ranks.play_with_the_recurrent_kernel, folder, JOBS[1:2])
    for request, output in rollout.turns.values():
        assert_logprobs_match(folder, [Request(request.prompt, 1, 0)], WARM, [[output]])


def least_prefill(turns):
    """Every prefix that no decode step has read, once, and a token for each prompt that was there in full."""
    seen, count = set(), 0
    for request, output in turns.values():
        text = (*request.prompt.tolist(), *output.tokens.tolist())
        count += max(1, sum(text[:stop] not in seen for stop in range(1, len(request.prompt) + 1)))
        seen |= {text[:stop] for stop in range(1, len(text))}
    return count


@pytest.mark.medium
def test_no_cached_prefix_is_computed_again(tiny_model):
    [[*cached, evicted]] = on_ranks(episode_ranks.play_rollouts, tiny_model("llama"), [*JOBS[:2], (appended, WARM, 1)])
    for rollout in cached:
        assert rollout.prefilled == least_prefill(rollout.turns)
    assert least_prefill(evicted.turns) < evicted.prefilled


@pytest.mark.slow
def test_a_recurrent_model_resumes_from_snapshots(tiny_model):
    [rollouts] = on_ranks(episode_ranks.play_rollouts, tiny_model("qwen3_5_text"), JOBS[:2])
    for rollout, rewritten in zip(rollouts, (1, TURNS), strict=True):
        again = GROUPS * MEMBERS * rewritten * REWRITE_MARGIN + len(episode_ranks.SYSTEM)
        assert rollout.prefilled <= least_prefill(rollout.turns) + again


@pytest.mark.medium
@pytest.mark.parametrize("layout", [{}, slow({"tp": 2})], ids=str)
def test_a_slow_episode_holds_up_no_other_and_a_cancelled_turn_gives_up_its_row(tiny_model, layout):
    events, rows = on_ranks(episode_ranks.order_of_events, tiny_model("llama"), WARM, **layout)[0]
    assert events == ["quick", "slow tool", "long turn"]
    assert max(rows) >= 3 and rows[-1] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "cuda"), [("deepseek_v3", False), pytest.param("llama", "emulated", marks=pytest.mark.gpu)]
)
def test_turns_follow_a_training_adapter_and_only_graphs_outlast_a_rollout(tiny_model, dataset, family, cuda):
    config = make_config("sft", tiny_model(family, num_hidden_layers=2), dataset("sft"), lr=0.02, train_iters=2, **LORA)
    [(first, second)] = run_ranks(1, episode_ranks.play_while_training, config, WARM, cuda=cuda)
    for in_episode, alone, _ in first, second:
        np.testing.assert_allclose(in_episode, alone, rtol=0, atol=1e-4)
    assert abs(first[0][0] - second[0][0]) > 1e-2
    assert first[2] > 0 and (second[2] == 0) == bool(cuda)
