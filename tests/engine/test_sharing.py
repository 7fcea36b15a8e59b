"""What prompts have in common is read once, and no result changes."""

import random

import numpy as np
import pytest
import torch

from swift_megatron.engine.batching.sharing import packed_length, runs_of
from swift_megatron.ops.packing import prefixes_of
from swift_megatron.types import Completion, Sample
from tests.layouts.support import task_config, train_each
from tests.models import oracle
from tests.models.support import run
from tests.support.training import assert_same_run, assert_same_tensors, make_config

SYSTEM = "Answer briefly and kindly."


def sample(prompt, *answers):
    completions = (Completion(np.array(each, np.int32), np.ones(len(each), np.float32)) for each in answers)
    return Sample(0, np.array(prompt, np.int32), tuple(completions))


def tokens_read(samples):
    return sum(map(len, runs_of(samples, share_prompts=True).tokens))


def test_each_answer_follows_exactly_its_own_prompt():
    shared_starts = 0
    for seed in range(300):
        rng = random.Random(seed)
        starts = [rng.choices(range(2), k=rng.randint(14, 20)) for _ in range(2)]
        samples = [
            sample(
                rng.choice(starts) + rng.choices(range(2), k=rng.randint(0, 3)),
                *(rng.choices(range(9), k=rng.randint(1, 4)) for _ in range(rng.randint(1, 2))),
            )
            for _ in range(rng.randint(0, 6))
        ]
        runs = runs_of(samples, share_prompts=True)
        wanted = [[*each.prompt, *answer.tokens[:-1]] for each in samples for answer in each.completions]
        chains = [[*prefixes_of(runs.segments, index), index] for index in runs.leaves]
        assert [[token for index in chain for token in runs.tokens[index]] for chain in chains] == wanted
        assert packed_length(samples, share_prompts=False) == sum(map(len, wanted))
        # The planner adds up the sizes of pack groups to keep a pack within its budget.
        assert tokens_read(samples) <= sum(packed_length(pack_group, True) for pack_group in (samples[:2], samples[2:]))
        shared_starts += any(len(chain) >= 3 for chain in chains)
    assert shared_starts > 100


@pytest.mark.parametrize(("start", "answer", "saved"), [(30, 10, 60), (15, 10, 0), (30, 1000, 0)])
def test_a_start_is_shared_only_where_that_pays(start, answer, saved):
    samples = [sample([0] * start + [number, 9], [1] * answer) for number in (1, 2, 3)]
    assert packed_length(samples, share_prompts=False) - tokens_read(samples) == saved


def test_a_shared_system_prompt_gives_the_gradients_of_transformers(tiny_model, dataset):
    result = run(make_config("sft", tiny_model(), dataset("sft"), system=SYSTEM, micro_batch_size=8, train_iters=1))
    (samples,) = result.steps
    assert packed_length(samples, share_prompts=False) - tokens_read(samples) > 7 * len(SYSTEM)
    model = oracle.load(tiny_model(), torch.float64)
    loss = -oracle.logprobs(model, samples).mean()
    loss.backward()
    assert result.trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_tensors(result.trace.gradients[0], oracle.gradients(model))


@pytest.mark.parametrize(
    ("task", "family", "layout"),
    [
        ("kto", "qwen3_moe", {"cp": 2}),
        pytest.param("dpo", "qwen2_moe", {"tp": 2, "sp": True, "cp": 2}, marks=pytest.mark.slow),
        pytest.param("grpo", "mistral", {"pp": 2}, marks=pytest.mark.slow),
        pytest.param("rm", "llama", {"cp": 2, "recompute_granularity": "full"}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.medium
def test_sharing_a_system_prompt_changes_no_task_in_any_layout(task, family, layout, tiny_model, dataset):
    flags = {"system": SYSTEM, "micro_batch_size": 8 if task == "grpo" else 4, "train_iters": 2}
    flags |= {"moe_aux_loss_coeff": 1.0} if "moe" in family else {}
    (shared,) = train_each([task_config(task, tiny_model(family), dataset, **flags, **layout)])
    (separate,) = train_each([task_config(task, tiny_model(family), dataset, share_prompts=False, **flags)])
    assert_same_run(shared, separate)
