"""Random episodes with forks. Ranks import this, so it imports no oracle."""

import random

import numpy as np

from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.types import Completion, Fork, Sample


def random_episode(rng, row, prompt, ids, longest_turn):
    """Forks keep nothing, everything or a part. Some turns are empty, and some start with a scored token."""
    tokens, weights, forks, length = [], [], [], len(prompt)
    for turn in range(rng.randint(1, 5)):
        if turn:
            length = rng.choice([0, length, rng.randint(0, length), max(length - 2, 0), max(length - 3, 0)])
            forks.append(Fork(len(tokens), length))
        for _ in range(rng.randint(0 if turn else 1, longest_turn)):
            tokens.append(rng.choice(ids))
            weights.append(rng.choice([0, 1, 1]) if length else 0)
            length += 1
    completion = Completion(np.array(tokens, np.int32), np.array(weights, np.float32), forks=tuple(forks))
    return Sample(row, np.array(prompt, np.int32), (completion,))


def random_groups(seed, groups=2, size=4, ids=(7, 8, 9), longest_turn=6, system=5):
    """Few ids, so that episodes often sample the same tokens. A group's prompts differ, and one episode is dropped."""
    rng = random.Random(seed)
    start, samples = rng.choices(ids, k=system), []
    for row in range(groups):
        prompt = start + rng.choices(ids, k=rng.randint(1, 4))
        for _ in range(size):
            samples.append(random_episode(rng, row, prompt + rng.choices(ids, k=rng.randint(0, 1)), ids, longest_turn))
    token = samples[1].prompt[:1]
    samples[1] = Sample(samples[1].row, token, (Completion(token, np.zeros(1, np.float32)),))
    return samples


def separate_sequences(samples):
    """Each sequence as a sample of its own, without forks."""
    separate = []
    for sample in samples:
        for each in sample.completions:
            for ids, part in each.sequences(sample.prompt):
                weights = np.concatenate([np.zeros(len(ids) - len(each.tokens[part]), np.float32), each.weights[part]])
                if len(ids) > 1:
                    separate.append(Sample(sample.row, ids[:1], (Completion(ids[1:], weights[1:]),)))
    return separate


def train_on(samples, trainer):
    """For `prepare=functools.partial(train_on, samples)`."""
    trainer.next_step_batch = lambda: StepBatch([sample] for sample in samples)
