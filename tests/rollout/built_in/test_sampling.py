"""From logits to tokens, against transformers' processors and formulas in float64."""

import dataclasses

import pytest
import torch
from transformers.generation import logits_process

from swift_megatron.rollout.engines.built_in.sampling import BLOCK, sample, search_cutoff
from swift_megatron.rollout.engines.interface import SamplingParams

# The last block of ids is a partial one.
PARAMS = SamplingParams(max_tokens=6, eos_ids=(0,), vocab_size=2 * BLOCK + 37, temperature=0.7)


def random_logits(*shape, spread=2.0):
    return spread * torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 5},
        {"top_k": 1000},
        {"top_p": 0.8},
        {"top_p": 1e-6},
        {"repetition_penalty": 1.7},
        {"banned_ids": tuple(range(0, 600, 2))},
        {"banned_ids": tuple(range(0, 600, 2)), "top_k": 5, "repetition_penalty": 1.7},
        {"top_k": 12, "top_p": 0.9, "repetition_penalty": 0.6},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_that_transformers_samples(options):
    params, count, known = dataclasses.replace(PARAMS, **options), 2000, PARAMS.vocab_size
    logits = random_logits(1, known + 3)
    history = torch.tensor([[int(logits[0, :known].argmax()), 4, 4, 2, 9]])
    # Evenly spaced numbers, 1 included, give every token its probability to within one sample.
    uniforms = torch.arange(1, count + 1, dtype=torch.float64) / count
    tokens, logprobs = sample(logits.expand(count, -1), uniforms, history.expand(count, -1), params)
    tokens = tokens.long()

    processors = [
        logits_process.SuppressTokensLogitsProcessor(params.banned_ids),
        logits_process.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        logits_process.TemperatureLogitsWarper(params.temperature),
        logits_process.TopKLogitsWarper(params.top_k or known),
        logits_process.TopPLogitsWarper(params.top_p),
    ]
    expected = logits_process.LogitsProcessorList(processors)(history, logits[:, :known].double()).softmax(1)[0]
    assert (expected[tokens] > 0).all()
    torch.testing.assert_close(tokens.bincount(minlength=known).double() / count, expected, rtol=0, atol=1.01 / count)
    torch.testing.assert_close(logprobs, (logits[0] / params.temperature).log_softmax(0)[tokens])


def test_a_large_vocabulary_is_sampled_as_in_float64():
    params = dataclasses.replace(PARAMS, vocab_size=151_665, temperature=1.0)
    logits = random_logits(1, params.vocab_size, spread=3.0)
    uniforms = torch.linspace(1e-9, 1, 64, dtype=torch.float64)
    tokens = sample(logits.expand(len(uniforms), -1), uniforms, None, params)[0].long()
    probs = logits[0].double().softmax(0)
    ends = probs.cumsum(0)[tokens]
    assert (uniforms <= ends + 2e-7).all()
    assert (uniforms >= ends - probs[tokens] - 2e-7).all()


def test_ids_far_below_the_rounding_of_fp32_keep_their_share():
    params = dataclasses.replace(PARAMS, vocab_size=4 * BLOCK, temperature=1.0)
    logits = torch.full((1, params.vocab_size), -23.0)
    logits[0, 0] = 0
    rare = torch.arange(BLOCK, params.vocab_size)
    probs = logits[0].double().softmax(0)
    middles = (probs.cumsum(0) - probs / 2)[rare]
    # The first block's fp32 sum cannot hold its rare ids, which moves the later ones by less than a block.
    tokens = sample(logits.expand(len(rare), -1), middles, None, params)[0].long()
    assert tokens.diff().tolist() == [1] * (len(rare) - 1)


def test_ids_that_tie_with_the_last_one_kept_are_kept():
    logits, uniforms = torch.tensor([[1.0, 0, 2, 1, 1, 1]]), torch.linspace(0.01, 1, 100, dtype=torch.float64)
    for options in ({"top_k": 2}, {"top_p": 0.6}):
        params = dataclasses.replace(PARAMS, vocab_size=6, **options)
        assert sample(logits.expand(100, -1), uniforms, None, params)[0].unique().tolist() == [0, 2, 3, 4, 5]


@pytest.mark.parametrize("top_p", [0.0, 1e-6, 0.5, 0.95, 0.999])
@pytest.mark.parametrize("spread", [0.0, 1.0, 30.0])
def test_the_search_for_top_p_finds_the_cutoff_of_a_full_sort(top_p, spread):
    probs = random_logits(8, 1000, spread=spread).softmax(1)
    descending = probs.double().sort(descending=True).values
    kept = (descending.cumsum(1) < top_p * descending.sum(1, keepdim=True)).sum(1, keepdim=True)
    assert torch.equal(search_cutoff(probs, top_p).double(), descending.gather(1, kept))
