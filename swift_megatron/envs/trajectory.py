"""Joins an episode's turns into the tokens that are trained."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from swift_megatron.envs.session import Generation
from swift_megatron.types import Floats, Fork, Tokens, common_prefix_length


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Each sampled token stands behind exactly the context that it was sampled in.

    Attributes:
        prompt: The first turn's context.
        tokens: [n] all that followed, up to the last sampled token.
        sampled: [n] true on the tokens that the policy sampled.
        trained: [n] true on those of them that get a loss.
        logprobs: [n] the sampler's; 0 on observations.
        forks: The places where a turn's context did not go on from the turn before.
    """

    prompt: Tokens
    tokens: Tokens
    sampled: NDArray[np.bool_]
    trained: NDArray[np.bool_]
    logprobs: Floats
    forks: tuple[Fork, ...]

    @classmethod
    def of(cls, turns: Sequence[Generation]) -> "Trajectory":
        """From at least one turn."""
        prompt = sequence = turns[0].prompt.tokens
        tokens, sampled, trained, logprobs, forks = [], [], [], [], []
        length = 0
        for turn in turns:
            context, output = turn.prompt.tokens, turn.output
            kept = common_prefix_length(sequence, context)
            if kept < len(sequence):
                forks.append(Fork(length, kept))
            unsampled = np.zeros(len(context) - kept, bool)
            tokens += [context[kept:], output.tokens]
            sampled += [unsampled, np.ones(len(output.tokens), bool)]
            trained += [unsampled, turn.trained]
            logprobs += [unsampled.astype(np.float32), output.logprobs]
            length += len(unsampled) + len(output.tokens)
            sequence = np.concatenate([context, output.tokens])
        return cls(prompt, *map(np.concatenate, (tokens, sampled, trained, logprobs)), tuple(forks))  # type: ignore[call-arg]
