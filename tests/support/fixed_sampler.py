"""Completions that depend on a request's seed alone, so that every layout and every oracle trains on the same ones."""

import numpy as np

from swift_megatron.types import CompletionOutput


def fixed_completion(rng, params):
    """Of 1 to `max_tokens` tokens; about a quarter are cut off. Its log-probs are near a random model's, not equal."""
    truncated = bool(rng.random() < 0.25)
    length = params.max_tokens if truncated else int(rng.integers(1, params.max_tokens + 1))
    tokens = rng.choice(np.setdiff1d(np.arange(params.vocab_size), params.eos_ids + params.banned_ids), length).astype(
        np.int32
    )
    if not truncated:
        tokens[-1] = params.eos_ids[0]
    logprobs = rng.normal(-np.log(params.vocab_size), 0.5, length).astype(np.float32)
    return CompletionOutput(tokens, logprobs, truncated)


class FixedSampler:
    def sync(self):
        pass

    def generate(self, requests, params):
        generators = [np.random.default_rng(request.seed) for request in requests]
        return [
            [fixed_completion(rng, params) for _ in range(request.count)]
            for rng, request in zip(generators, requests, strict=True)
        ]

    def close(self):
        pass


def use_fixed_completions(trainer):
    """For `train(config, prepare=use_fixed_completions)`."""
    trainer.rollouts.sampler = FixedSampler()
