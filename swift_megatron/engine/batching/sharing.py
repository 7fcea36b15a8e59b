"""Cuts samples into the runs of tokens that the model reads, so that what they have in common is read once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from swift_megatron.ops.packing import Segment
from swift_megatron.types import Completion, Sample, Tokens

# Attention spends a copy of its keys, or a call, on a shared start. A shorter start or smaller saving does not pay.
_SHORTEST_START, _LEAST_SAVING = 16, 0.03


@dataclass(frozen=True)
class Runs:
    """A pack's segments: starts that prompts share, such as a system prompt; prompts; and completions.

    Attributes:
        tokens: The ids in each segment. A completion's last token is only ever a target, and is left out.
        completions: The segment of each completion.
    """

    segments: list[Segment]
    tokens: list[Tokens]
    completions: list[int]

    @classmethod
    def of(cls, samples: Sequence[Sample], share_prompts: bool) -> "Runs":
        walk = list(_walk(samples, share_prompts))
        start_lengths = _shared_starts(walk) if share_prompts else {}
        runs, starts, root = cls([], [], []), {}, 0
        for prompt, completion in walk:
            if prompt is not None:
                opening = _opening(prompt)
                length = start_lengths.get(opening, 0)
                if length and opening not in starts:
                    starts[opening] = runs.add(prompt[:length], None)
                root = runs.add(prompt[length:], starts.get(opening))
            runs.completions.append(runs.add(completion.tokens[:-1], root))
        return runs

    @property
    def length(self) -> int:
        return sum(map(len, self.tokens))

    def add(self, tokens: Tokens, prefix: int | None) -> int:
        self.segments.append(Segment(len(tokens), prefix))
        self.tokens.append(tokens)
        return len(self.segments) - 1


def packed_length(samples: Sequence[Sample], share_prompts: bool) -> int:
    """The most tokens that these samples add to a pack. A shared start counts in full: others can cut it short."""
    walk = _walk(samples, share_prompts)
    return sum(len(each.tokens) - 1 + (0 if prompt is None else len(prompt)) for prompt, each in walk)


def sharing_groups(samples: Sequence[Sample], budget: int) -> list[list[Sample]]:
    """Neighbours with one prompt as one pack group, as far as `budget` tokens allow."""
    groups: list[list[Sample]] = []
    for sample in samples:
        same_prompt = groups and np.array_equal(groups[-1][0].prompt, sample.prompt)
        if same_prompt and packed_length([*groups[-1], sample], share_prompts=True) <= budget:
            groups[-1].append(sample)
        else:
            groups.append([sample])
    return groups


def _walk(samples: Sequence[Sample], share_prompts: bool) -> Iterator[tuple[Tokens | None, Completion]]:
    """Each completion, with its prompt unless the one before it had the same."""
    previous = None
    for sample in samples:
        for completion in sample.completions:
            shared = share_prompts and previous is not None and np.array_equal(previous, sample.prompt)
            yield None if shared else sample.prompt, completion
            previous = sample.prompt


def _opening(prompt: Tokens) -> bytes:
    """A prompt keeps its last token to itself, because that one predicts its completions."""
    return prompt[:-1][:_SHORTEST_START].tobytes()


def _shared_starts(walk: list[tuple[Tokens | None, Completion]]) -> dict[bytes, int]:
    """For the prompts that open alike, the length of their common start."""
    alike: dict[bytes, list[Tokens]] = defaultdict(list)
    total = 0
    for prompt, completion in walk:
        total += len(completion.tokens) + (0 if prompt is None else len(prompt))
        if prompt is not None and len(prompt) > _SHORTEST_START:
            alike[_opening(prompt)].append(prompt[:-1])
    lengths, saved = {}, 0
    for opening, prompts in alike.items():
        if len(prompts) > 1:
            shortest = min(map(len, prompts))
            same = (np.stack([prompt[:shortest] for prompt in prompts]) == prompts[0][:shortest]).all(0)
            lengths[opening] = int(same.cumprod().sum())
            saved += lengths[opening] * (len(prompts) - 1)
    return lengths if saved >= _LEAST_SAVING * total else {}
