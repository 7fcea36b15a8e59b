"""From rendered text to a sample: its tokens, the weight of each, and where its prompt ends."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.rendering import Rendered
from swift_megatron.data.formats.media import MARKS
from swift_megatron.data.formats.turns import BadRow
from swift_megatron.data.images.processor import image_processor_of
from swift_megatron.data.images.tokens import ImageTokens
from swift_megatron.data.tokenize.loss_scale import LossScale
from swift_megatron.data.tokenize.tokens import Encoded, TextEncoder
from swift_megatron.data.tokenize.truncation import Dropped, first_trained, split_at, too_long
from swift_megatron.types import Floats, Image, Sample, Tokens


@dataclass(frozen=True)
class CompletionText:
    """A text to train, and the weight of each completion in it."""

    rendered: Rendered
    weights: dict[int, float]
    plain: bool
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class _Tokenised:
    tokens: Tokens
    weights: Floats
    first_character: int


class SampleBuilder:
    def __init__(self, config: TrainConfig, tokenizer: Any, max_length: int, *, scores_last_token: bool) -> None:
        self._strategy, self._max_length = config.truncation_strategy, max_length
        self._loss_scale, self._scores_last_token = LossScale.parse(config.loss_scale), scores_last_token
        processor = image_processor_of(tokenizer)
        self._text = TextEncoder(tokenizer, private=config.streaming, reads_images=processor is not None)
        self.image_tokens = ImageTokens(processor, tokenizer) if processor else None

    def prompt(self, text: str, *, plain: bool, images: Sequence[Image] = ()) -> Tokens:
        start, stop = self._needed([text])[0]
        tokens = self._encode(text[start:stop], plain, images).ids
        if not len(tokens):
            raise BadRow("the prompt is empty")
        return tokens

    def single(self, side: CompletionText, label: bool | None) -> Sample:
        whole = self._tokenise(side, *self._needed([side.rendered.text])[0])
        cut = first_trained(whole.weights)
        return Sample(0, whole.tokens[:cut], (split_at(whole.tokens, whole.weights, cut),), label)

    def pair(self, texts: Sequence[CompletionText], margin: float) -> Sample:
        needed = self._needed([side.rendered.text for side in texts])
        chosen, rejected = sides = [self._tokenise(side, *part) for side, part in zip(texts, needed, strict=True)]
        if np.array_equal(chosen.tokens, rejected.tokens):
            if needed[0][1] < len(texts[0].rendered.text):
                raise Dropped(f"chosen and rejected are the same after the cut at --max_length {self._max_length}")
            raise BadRow("the chosen and rejected completions are the same", "once the chat template has rendered them")
        cut = min(_shared_length(chosen.tokens, rejected.tokens), *(first_trained(side.weights) for side in sides))
        if cut == 0:
            raise BadRow("the prompt is too short to keep a token of its own")
        shown = [
            MARKS.findall(each.rendered.text, 0, side.first_character) for each, side in zip(texts, sides, strict=True)
        ]
        if chosen.first_character == rejected.first_character and shown[0] == shown[1]:
            # One side merged with the prompt's last token. Both are scored from there, so that they stay comparable.
            for side in sides:
                first = first_trained(side.weights)
                side.weights[cut:first] = side.weights[first : first + 1].sum()
        completions = tuple(split_at(side.tokens, side.weights, cut) for side in sides)
        return Sample(0, chosen.tokens[:cut], completions, margin=margin)

    def _encode(self, text: str, plain: bool, images: Sequence[Image]) -> Encoded:
        encode = partial(self._text.encode, plain=plain)
        return self.image_tokens.encode(text, images, encode) if self.image_tokens else encode(text)

    def _needed(self, texts: Sequence[str]) -> list[tuple[int, int]]:
        """The characters of each text that `--max_length` could keep, so that a huge row is never tokenised whole."""
        strategy = self._strategy
        if strategy == "split" or (self.image_tokens and any(map(MARKS.search, texts))):
            return [(0, len(text)) for text in texts]
        sizes = [self._text.enough_characters(text, self._max_length, from_end=strategy == "left") for text in texts]
        if strategy == "delete" and sizes != list(map(len, texts)):
            raise too_long(self._max_length)
        if strategy != "left":
            return [(0, size) for size in sizes]
        starts = [len(text) - size for text, size in zip(texts, sizes, strict=True)]
        if len(texts) == 2 and max(starts) and max(starts) > len(os.path.commonprefix(list(texts))):
            raise Dropped(f"the completion alone fills --max_length {self._max_length}")
        return [(min(starts), len(text)) for text in texts]

    def _tokenise(self, side: CompletionText, origin: int, stop: int) -> _Tokenised:
        """Tokens and weights of the characters from `origin` to `stop`."""
        text = side.rendered.text
        tokens, offsets, of_images = self._encode(text[origin:stop], side.plain, side.images)
        starting_before = partial(bisect_left, offsets, key=itemgetter(0))
        ending_by = partial(bisect_right, offsets, key=itemgetter(1))

        def touching(start: int, end: int) -> slice:
            return slice(ending_by(start - origin), starting_before(end - origin))

        def within(start: int, end: int) -> slice:
            return slice(starting_before(start - origin), ending_by(end - origin))

        weights = np.full(len(tokens), float(self._loss_scale.base == "all"), np.float32)
        first_character = -1
        for index, (start, end) in side.rendered.spans.items():
            weight, span = side.weights.get(index, 0.0), touching(start, end)
            if side.plain and origin < start < stop and weight and first_character < 0:
                # As in TRL, the completion starts where the ids stop being those of the prompt alone.
                alone = self._encode(text[origin:start], True, side.images).ids
                span = slice(min(span.start, _shared_length(alone, tokens)), span.stop)
            weights[span] = weight
            if weight and first_character < 0:
                first_character = start
            for begin, finish, factor in self._loss_scale.factors(text[start : min(end, stop)]):
                stretch = (touching if factor else within)(start + begin, start + finish)
                weights[stretch if begin else self._first_stretch(stretch, span)] *= factor
                if not factor and start + begin == first_character:
                    first_character = start + finish
        weights[span.stop :] = 0.0
        if len(of_images):
            weights[of_images] = 0.0
        if self._scores_last_token:
            weights[-1] = 1.0
        return _Tokenised(tokens, weights, first_character)

    def _first_stretch(self, stretch: slice, span: slice) -> slice:
        """A token that the completion shares with the prompt belongs to it."""
        return slice(span.start, stretch.stop)


def _shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
