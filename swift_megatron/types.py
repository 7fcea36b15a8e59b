"""Records that pass between the layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Floats = NDArray[np.float32]

# What a trainer needs of a row: a text, a completion, (chosen, rejected), one with a label, or a prompt.
SampleKind = Literal["text", "completion", "pair", "labelled", "prompt"]

# A column that a prompt's sample gains: the text with which the generation prompt opens the completion, as "<think>\n".
RESPONSE_PREFIX = "response_prefix"
# Where a dataset's own column of that name waits until rewards are called.
OWN_RESPONSE_PREFIX = "response_prefix (the dataset's)"


@dataclass(frozen=True, eq=False)
class Completion:
    """Tokens that follow a prompt.

    Attributes:
        tokens: [n] ids.
        weights: [n] Megatron's loss mask, as weights. A token is *scored* unless its weight is 0.
        token_values: [n] arrays that a trainer attaches, such as reference log-probs.
        values: Scalars that a trainer attaches, such as an advantage.
    """

    tokens: Tokens
    weights: Floats
    token_values: Mapping[str, Floats] = field(default_factory=dict)
    values: Mapping[str, float] = field(default_factory=dict)

    def scored(self, name: str) -> Floats:
        """The token values `name` of the scored tokens only."""
        return self.token_values[name][self.weights != 0]

    def spread(self, scored: NDArray[Any] | float) -> Floats:
        """[n] token values from those of the scored tokens, with 0 on the others."""
        values = np.zeros(len(self.tokens), np.float32)
        values[self.weights != 0] = scored
        return values


@dataclass(frozen=True, eq=False)
class Sample:
    """A prompt of at least one token and the completions that share it.

    Attributes:
        row: Index in the prepared dataset.
        completions: One completion, (chosen, rejected), or none for a bare prompt. Each episode is its own sample.
        label: Whether a labelled row's completion is desirable.
        margin: How much higher a reward model should score the chosen completion.
        columns: For a bare prompt, what rewards receive: `messages`, `prompt` and the row's other columns.
            `response_prefix` is there if the prompt ends in text that opens the completion.
    """

    row: int
    prompt: Tokens
    completions: tuple[Completion, ...] = ()
    label: bool | None = None
    margin: float = 0.0
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class CompletionOutput:
    """One sampled completion.

    Attributes:
        tokens: [n] sampled ids, the end token included when one was sampled.
        logprobs: [n] the sampler's log-prob of each id, after temperature.
        truncated: Whether the length limit, not an end token, stopped it.
    """

    tokens: Tokens
    logprobs: Floats
    truncated: bool
