"""Seeded properties of `Trajectory`, on turns whose contexts extend, edit, shorten or replace one another."""

import numpy as np
import pytest

from swift_megatron.data.chat.dialogue import Reply, TurnPrompt
from swift_megatron.envs.session import Generation
from swift_megatron.envs.trajectory import Trajectory
from swift_megatron.types import Completion, CompletionOutput


def random_turns(rng):
    def ids(least):
        # So few ids that contexts often agree by chance.
        return rng.integers(0, 3, rng.integers(least, 5)).astype(np.int32)

    turns, sequences = [], [ids(1)]
    for _ in range(rng.integers(1, 7)):
        earlier = sequences[-1] if rng.random() < 0.7 else sequences[rng.integers(len(sequences))]
        kept = len(earlier) if rng.random() < 0.5 else rng.integers(len(earlier) + 1)
        context, tokens = np.concatenate([earlier[:kept], ids(0 if kept else 1)]), ids(1)
        output = CompletionOutput(tokens, -rng.random(len(tokens)).astype(np.float32), truncated=False)
        turns.append(Generation(TurnPrompt(context), output, Reply("", {}), rng.random(len(tokens)) < 0.8))
        sequences.append(np.concatenate([context, tokens]))
    return turns


@pytest.fixture(scope="module")
def episodes():
    return [
        (turns, Trajectory.of(turns)) for seed in range(400) for turns in [random_turns(np.random.default_rng(seed))]
    ]


def test_each_sampled_token_stands_once_behind_the_context_that_it_was_sampled_in(episodes):
    for turns, trajectory in episodes:
        expected = [
            ([*turn.prompt.tokens, *turn.output.tokens[: at + 1]], turn.output.logprobs[at], turn.trained[at])
            for turn in turns
            for at in range(len(turn.output.tokens))
        ]
        completion = Completion(trajectory.tokens, trajectory.trained, forks=trajectory.forks)
        actual = [
            ([*sequence[: len(sequence) - part.stop + at + 1]], trajectory.logprobs[at], trajectory.trained[at])
            for sequence, part in completion.sequences(trajectory.prompt)
            for at in range(part.start, part.stop)
            if trajectory.sampled[at]
        ]
        assert actual == expected
        assert not (trajectory.trained & ~trajectory.sampled).any()


def test_it_forks_exactly_where_a_context_does_not_go_on_and_stores_nothing_that_both_sides_share(episodes):
    for turns, trajectory in episodes:
        ends = [[*turn.prompt.tokens, *turn.output.tokens] for turn in turns]
        contexts = {number: turn.prompt.tokens.tolist() for number, turn in enumerate(turns[1:], 2)}
        broken = [number for number, ids in contexts.items() if ids[: len(ends[number - 2])] != ends[number - 2]]
        assert list(trajectory.forked_turns) == broken
        for number, fork in zip(broken, trajectory.forks, strict=True):
            context = contexts[number]
            assert fork.kept == len(context) or context[fork.kept] != ends[number - 2][fork.kept]
            assert fork.kept or not trajectory.sampled[fork.start]
    assert {min(fork.kept, 1) for _, trajectory in episodes for fork in trajectory.forks} == {0, 1}
