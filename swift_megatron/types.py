"""Records that pass between the layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Floats = NDArray[np.float32]

# What a trainer needs of a row: a text, an answer, (chosen, rejected), an answer and its label, or a prompt.
SampleKind = Literal["text", "completion", "pair", "labelled", "prompt"]


@dataclass(frozen=True, eq=False)
class Completion:
    """Tokens that follow a prompt.

    Attributes:
        tokens: [n] ids.
        weights: [n] loss weight of each token; a token of weight 0 is read but never scored.
        token_values: [n] arrays that a trainer attaches, such as reference log-probs.
        values: Scalars that a trainer attaches, such as an advantage.
    """

    tokens: Tokens
    weights: Floats
    token_values: Mapping[str, Floats] = field(default_factory=dict)
    values: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Sample:
    """A prompt of at least one token and the continuations that share it.

    Attributes:
        row: Index in the prepared dataset.
        completions: One answer, (chosen, rejected), a sampled group, or none for a bare prompt.
        label: Whether a labelled row's answer is desirable.
        margin: How much higher a reward model should score the chosen answer.
        columns: For a bare prompt, what rewards receive: `messages`, `prompt` and the row's other columns.
            `response_prefix` is there if the prompt ends in text that opens the answer.
    """

    row: int
    prompt: Tokens
    completions: tuple[Completion, ...] = ()
    label: bool | None = None
    margin: float = 0.0
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class CompletionOutput:
    """One sampled answer.

    Attributes:
        tokens: [n] sampled ids, the end token included when one was sampled.
        logprobs: [n] the sampler's log-prob of each id, after temperature.
        truncated: Whether the length limit, not an end token, stopped it.
    """

    tokens: Tokens
    logprobs: Floats
    truncated: bool
