"""Joins an episode's turns into the tokens that are trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from swift_megatron.envs.session import Generation
from swift_megatron.types import Floats, Fork, RoutedExperts, Tokens, common_prefix_length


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
        forked_turns: The turn, counted from 1, that each fork leads to.
        routed_experts: Of the prompt and `tokens`, each from the first turn that read it.
    """

    prompt: Tokens
    tokens: Tokens
    sampled: NDArray[np.bool_]
    trained: NDArray[np.bool_]
    logprobs: Floats
    forks: tuple[Fork, ...]
    forked_turns: tuple[int, ...]
    routed_experts: RoutedExperts | None = None

    @classmethod
    def of(cls, turns: Sequence[Generation]) -> "Trajectory":
        """From at least one turn."""
        prompt = sequence = turns[0].prompt.tokens
        tokens, sampled, trained, logprobs, forks = [], [], [], [], {}
        length = 0
        for number, turn in enumerate(turns, 1):
            context, output = turn.prompt.tokens, turn.output
            kept = common_prefix_length(sequence, context)
            if kept < len(sequence):
                forks[number] = Fork(length, kept)
            unsampled = np.zeros(len(context) - kept, bool)
            tokens += [context[kept:], output.tokens]
            sampled += [unsampled, np.ones(len(output.tokens), bool)]
            trained += [unsampled, np.asarray(turn.trained, bool).reshape(len(output.tokens))]
            logprobs += [unsampled.astype(np.float32), output.logprobs]
            length += len(unsampled) + len(output.tokens)
            sequence = np.concatenate([context, output.tokens])
        join = np.concatenate
        return cls(
            prompt,
            join(tokens),
            join(sampled),
            join(trained),
            join(logprobs),
            tuple(forks.values()),
            tuple(forks),
            _routed_experts(turns),
        )


def _routed_experts(turns: Sequence[Generation]) -> RoutedExperts | None:
    if turns[0].output.routed_experts is None:
        return None
    parts = [turns[0].routed_experts(0)]
    # For a sequence's last token, which no pass has read.
    unread = np.zeros_like(parts[0][:1])
    for before, turn in pairwise(turns):
        sequence = np.concatenate([before.prompt.tokens, before.output.tokens])
        kept = common_prefix_length(sequence, turn.prompt.tokens)
        parts += [unread, turn.routed_experts(kept)] if kept < len(sequence) else [turn.routed_experts(kept - 1)]
    return RoutedExperts(np.concatenate([*parts, unread]))
