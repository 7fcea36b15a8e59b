"""`--truncation_strategy`: what becomes of a sample that is longer than `--max_length`."""

from dataclasses import replace

import numpy as np

from swift_megatron.types import Completion, Floats, Sample, Tokens


class Dropped(Exception):
    """A sound row that the flags or the task leave out."""


def too_long(max_length: int) -> Dropped:
    return Dropped(f"longer than --max_length {max_length}; raise it or set --truncation_strategy")


def split_at(tokens: Tokens, weights: Floats, start: int) -> Completion:
    """The tokens from `start` to the last trained one."""
    trained = weights[start:].nonzero()[0]
    if not len(trained):
        raise Dropped("no token is left to train on")
    end = start + int(trained[-1]) + 1
    return Completion(tokens[start:end], weights[start:end])


def first_trained(weights: Floats) -> int:
    """Nothing predicts the very first token, so it is never trained."""
    return 1 + int((weights[1:] != 0).argmax()) if len(weights) > 1 else 1


def fit(sample: Sample, max_length: int, strategy: str) -> list[Sample]:
    """Samples in which the prompt and any one completion have at most `max_length` tokens."""
    prompt, completions = sample.prompt, sample.completions
    excess = len(prompt) + max((len(completion.tokens) for completion in completions), default=0) - max_length
    if excess <= 0:
        return [sample]
    if strategy == "delete":
        raise too_long(max_length)
    if strategy == "right":
        return [_cut_end(sample, max_length)]
    if strategy == "left" and excess < len(prompt):
        return [replace(sample, prompt=prompt[excess:])]
    if len(completions) != 1 or sample.label is not None:
        raise Dropped(f"the completion alone fills --max_length {max_length}")
    tokens = np.concatenate([prompt, completions[0].tokens])
    weights = np.concatenate([np.zeros(len(prompt), np.float32), completions[0].weights])
    chunks = []
    for start in [excess] if strategy == "left" else range(0, len(tokens), max_length):
        chunk, chunk_weights = tokens[start : start + max_length], weights[start : start + max_length]
        if chunk_weights[1:].any():
            cut = first_trained(chunk_weights)
            chunks.append(replace(sample, prompt=chunk[:cut], completions=(split_at(chunk, chunk_weights, cut),)))
    if not chunks:
        raise Dropped("no token is left to train on")
    return chunks


def _cut_end(sample: Sample, max_length: int) -> Sample:
    room = max_length - len(sample.prompt)
    if room <= 0:
        raise Dropped(f"the prompt alone fills --max_length {max_length}")
    completions = tuple(
        split_at(completion.tokens[:room], completion.weights[:room], 0) for completion in sample.completions
    )
    if len(completions) == 2 and np.array_equal(completions[0].tokens, completions[1].tokens):
        raise Dropped(f"chosen and rejected are the same after the cut at --max_length {max_length}")
    return replace(sample, completions=completions)
