"""Records that pass between the layers."""

import copy
import hashlib
import json
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Floats = NDArray[np.float32]
# [tokens, layers with experts, top-k] as uint8, or as int16 beyond 256 experts.
ExpertIndices = NDArray[Any]

# What a trainer needs of a row: a text, a completion, (chosen, rejected), one with a label, a prompt, or a text with
# a classifier's target.
SampleKind = Literal["text", "completion", "pair", "labelled", "prompt", "classified"]
ProblemType = Literal["regression", "single_label_classification", "multi_label_classification"]
# The column of a classifier's sample: a class's index if single-label, and else a number for each label.
TARGET = "target"

# A column that a prompt's sample gains: the text with which the generation prompt opens the completion, as "<think>\n".
RESPONSE_PREFIX = "response_prefix"
# Where a dataset's own column of that name waits until rewards are called.
OWN_RESPONSE_PREFIX = "response_prefix (the dataset's)"
# A dataset's column: what the teacher reads in place of the last user turn.
TEACHER_PROMPT = "teacher_prompt"
# Columns of ids that only distillation reads. The first takes the place of `Sample.prompt` for the teacher. In a sample
# with the dataset's answer, the others are what it has as a bare prompt.
TEACHER_IDS, BARE_IDS, BARE_TEACHER_IDS = ID_COLUMNS = (
    "ids (teacher)",
    "ids (bare prompt)",
    "ids (teacher's bare prompt)",
)


@dataclass(frozen=True)
class Labels:
    """A classifier's outputs. A stored model need not say its `problem_type`."""

    names: tuple[str, ...]
    problem_type: ProblemType | None = None

    @cached_property
    def indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}


@dataclass(frozen=True)
class Image:
    """A picture as one processor sees it. It holds no pixels, and equal pictures are equal whatever their source.

    In token arrays its placeholders are replaced by `ids`, which are negative and follow from its content. So whatever
    compares or hashes tokens, as prefix trees and caches do, tells pictures apart.

    Attributes:
        digest: Of the file's bytes and of the processor's settings.
        length: Its placeholders, each of which takes one row of the tower's output. Text may stand between them.
        grid: The processor's account of its shape, for models whose positions depend on that.
        source: The absolute path of its file, or that file's bytes.
    """

    digest: bytes
    length: int
    grid: tuple[int, ...] = ()
    source: str | bytes = field(default=b"", compare=False, repr=False)

    @property
    def name(self) -> str:
        """For people: its path, or else something that tells it from others."""
        return self.source if isinstance(self.source, str) else f"{len(self.source):,} bytes, {self.digest[:6].hex()}"

    @cached_property
    def ids(self) -> Tokens:
        """[length] ids far below the small negative numbers that stand for "no token"."""
        stream = np.frombuffer(hashlib.shake_256(self.digest).digest(4 * self.length), "<i4")
        return np.minimum(stream | np.int32(-(2**31)), np.int32(-1024))


def locate_images(tokens: Tokens, images: Sequence[Image]) -> Iterator[tuple[Image, NDArray[np.intp]]]:
    """Each picture in a whole sequence, in order, with the places of its ids. The sequence's end may cut the last."""
    places = np.flatnonzero(tokens < 0)
    while len(places):
        found = (each for each in images if np.array_equal(tokens[places[: each.length]], each.ids[: len(places)]))
        if (image := next(found, None)) is None:
            raise ValueError(f"Token {places[0]} belongs to an image that did not come with its sequence.")
        yield image, places[: image.length]
        places = places[image.length :]


def with_placeholders(tokens: Tokens, placeholder: int) -> Tokens:
    """The ids that a tokenizer, an embedding or another program knows."""
    return np.where(tokens < 0, np.int32(placeholder), tokens)


class Fork(NamedTuple):
    """A place where history was rewritten, so that a new sequence begins.

    Attributes:
        start: The completion's first token that belongs to the new sequence.
        kept: How many tokens of the sequence before, its prompt included, that token follows. If it is 0, the token at
            `start` follows nothing and is not scored.
    """

    start: int
    kept: int


def common_prefix_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


class RoutedExperts:
    """The experts that a sampler chose. They take a hundred times the room of their tokens, so one rank holds them.

    A record that is sent to other ranks leaves them behind: pickling keeps only a name, which no other process knows.

    Attributes:
        indices: None on the other ranks.
    """

    _held: "weakref.WeakValueDictionary[bytes, RoutedExperts]" = weakref.WeakValueDictionary()

    def __init__(self, indices: ExpertIndices | None) -> None:
        self.indices, self._name = indices, uuid.uuid4().bytes
        self._held[self._name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return RoutedExperts._named, (self._name,)

    @staticmethod
    def _named(name: bytes) -> "RoutedExperts":
        return RoutedExperts._held.get(name) or RoutedExperts(None)


class Routing(NamedTuple):
    """The experts to replay, with a row for each token of a prompt and then of its completion.

    The row of a sequence's last token, which no pass reads, means nothing.

    Attributes:
        digests: Of each token's experts in all layers. Sequences share a token only if they agree in this too.
        indices: Those of this rank's layers. None until the sample's replica is known.
    """

    digests: NDArray[np.int32]
    indices: ExpertIndices | None = None


@dataclass(frozen=True, eq=False)
class Completion:
    """Tokens that follow a prompt.

    Attributes:
        tokens: [n] ids.
        weights: [n] Megatron's loss mask, as weights. A token is *scored* unless its weight is 0.
        token_values: [n] arrays that a trainer attaches, such as reference log-probs.
        values: Scalars that a trainer attaches, such as an advantage.
        forks: In order. Without any, the prompt and `tokens` are one sequence.
        routing: For router replay. Without it the routers choose freely.
    """

    tokens: Tokens
    weights: Floats
    token_values: Mapping[str, Floats] = field(default_factory=dict)
    values: Mapping[str, float] = field(default_factory=dict)
    forks: tuple[Fork, ...] = ()
    routing: Routing | None = None

    def sequences(self, prompt: Tokens) -> list[tuple[Tokens, slice]]:
        """Each whole sequence, with the part of `tokens` that it ends in."""
        starts = [Fork(0, len(prompt)), *self.forks]
        sequences, sequence = [], prompt
        for fork, end in zip(starts, [*(each.start for each in self.forks), len(self.tokens)], strict=True):
            sequence = np.concatenate([sequence[: fork.kept], self.tokens[fork.start : end]])
            sequences.append((sequence, slice(fork.start, end)))
        return sequences

    def along_sequences(self, rows: NDArray[Any]) -> list[NDArray[Any]]:
        """From a row for each token of the prompt and then of `tokens`, the rows of each of `sequences`."""
        prompt, own = np.split(rows, [len(rows) - len(self.tokens)])
        return [sequence for sequence, _ in replace(self, tokens=own).sequences(prompt)]

    def scored(self, name: str) -> Floats:
        """The token values `name` of the scored tokens only."""
        return self.token_values[name][self.weights != 0]

    def spread(self, scored: NDArray[Any] | float) -> Floats:
        """[n] token values from those of the scored tokens, with 0 on the others."""
        values = np.zeros(len(self.tokens), np.float32)
        values[self.weights != 0] = scored
        return values


class Origin(NamedTuple):
    """Where a row came from.

    Attributes:
        dataset: The file, folder or id, as the flag gave it.
        file: The dataset's file or split that holds the row.
        line: As error messages count it, from 1: the line of a text file, or else the row.
    """

    dataset: str
    file: str
    line: int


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
        channel: Under `--enable_channel_loss`, the name under which the row's loss is also logged.
        images: Those whose ids are in the prompt or in a completion, each once.
        origin: Of a row that was read from a dataset. Only logs use it, and no record or checkpoint holds it.
    """

    row: int
    prompt: Tokens
    completions: tuple[Completion, ...] = ()
    label: bool | None = None
    margin: float = 0.0
    columns: Mapping[str, Any] = field(default_factory=dict)
    channel: str | None = None
    images: tuple[Image, ...] = ()
    origin: Origin | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class CompletionOutput:
    """One sampled completion.

    Attributes:
        tokens: [n] sampled ids, the end token included when one was sampled.
        logprobs: [n] the sampler's log-prob of each id, after temperature.
        truncated: Whether the length limit, not an end token, stopped it.
        versions: [n] the optimizer steps behind the weights that sampled each id, from a background sampler.
        routed_experts: If asked for, those of the prompt from `routed_from` on, and of all but the last of `tokens`.
    """

    tokens: Tokens
    logprobs: Floats
    truncated: bool
    versions: NDArray[np.int32] | None = field(default=None, kw_only=True)
    routed_experts: RoutedExperts | None = field(default=None, kw_only=True)

    def first(self, length: int, truncated: bool) -> "CompletionOutput":
        """The same, cut to `length` tokens."""
        routed = self.routed_experts
        if routed and routed.indices is not None:
            routed = RoutedExperts(routed.indices[: len(routed.indices) - len(self.tokens[length:])])
        tokens, logprobs = self.tokens[:length], self.logprobs[:length]
        versions = None if self.versions is None else self.versions[:length]
        return CompletionOutput(tokens, logprobs, truncated, versions=versions, routed_experts=routed)


@dataclass(frozen=True, eq=False)
class TurnRequest:
    """One turn to sample.

    Attributes:
        episode: Its episode's number in the rollout. A later turn's prompt mostly starts with an earlier one's.
        group: Its group's number. The episodes of a group mostly start with the same prompt.
        seed: With the prompt and the weights, it decides the tokens.
        routed_from: For how many of the prompt's first tokens the episode already has the routed experts.
        images: Those whose ids are in the prompt.
    """

    episode: int
    group: int
    prompt: Tokens
    max_tokens: int
    seed: int
    routed_from: int = 0
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, eq=False)
class Transcript:
    """A multi-turn episode as rewards and logs read it.

    Attributes:
        messages: The whole conversation, of which the first `prompt_length` came before any sampled turn.
        turns: The sampled ids of each turn.
        infos: ms-swift's `rollout_infos`.
        environment: TRL's environment, which only the rank that played the episode has.
        forked_turns: The turns, counted from 1, whose prompt did not go on from the turn before.
        limit: The flag whose limit ended the episode, if one did.
        parse_errors: Why turns that looked like tool calls were not read as such.
        images: Those that came during the episode, which `messages` name by their digest.
    """

    messages: list[dict[str, Any]]
    prompt_length: int
    turns: tuple[Tokens, ...]
    infos: Mapping[str, Any] = field(default_factory=dict)
    environment: Any = None
    forked_turns: tuple[int, ...] = ()
    limit: str | None = None
    parse_errors: tuple[str, ...] = ()
    images: tuple[Image, ...] = ()

    def portable(self) -> "Transcript":
        """With nothing but JSON in it, so that it can go to other ranks and into logs."""
        messages, infos = json.loads(json.dumps([self.messages, dict(self.infos)], default=str, skipkeys=True))
        return replace(self, messages=messages, infos=infos, environment=None)


def row_columns(sample: Sample) -> dict[str, Any]:
    """A prompt's dataset row, as a copy, so that a plugin that edits it changes nothing for others."""
    return {
        RESPONSE_PREFIX if name == OWN_RESPONSE_PREFIX else name: value
        for name, value in copy.deepcopy(dict(sample.columns)).items()
        if name not in (RESPONSE_PREFIX, *ID_COLUMNS)
    }


def as_bare_prompt(sample: Sample) -> Sample:
    """A row without the dataset's answer, ready to be sampled from."""
    columns = dict(sample.columns)
    if BARE_TEACHER_IDS in columns:
        columns[TEACHER_IDS] = columns.pop(BARE_TEACHER_IDS)
    prompt = np.asarray(columns.pop(BARE_IDS, sample.prompt), np.int32)
    return replace(sample, prompt=prompt, completions=(), columns=columns)


def as_teacher_reads(sample: Sample) -> Sample:
    """The same completions behind the teacher's own prompt, if the row has one."""
    ids = sample.columns.get(TEACHER_IDS)
    if ids is None:
        return sample
    # A replayed routing has a row for each token of the student's prompt.
    completions = tuple(replace(each, routing=None) for each in sample.completions)
    return replace(sample, prompt=np.array(ids, np.int32), completions=completions)
