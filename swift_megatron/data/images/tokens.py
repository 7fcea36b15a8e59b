"""Tokenises a rendered text that has marks, with the characters of each token."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from swift_megatron.data.chat.control_tokens import ControlTokens
from swift_megatron.data.formats.media import MARKS, by_mark
from swift_megatron.data.images.processor import ImageProcessor
from swift_megatron.data.tokenize.tokens import Encoded
from swift_megatron.types import Image, Sample, Tokens


class ImageTokens:
    def __init__(self, processor: ImageProcessor, tokenizer: Any) -> None:
        self._processor, self._tokenizer = processor, tokenizer

    def encode(self, text: str, images: Sequence[Image], encode: Callable[[str], Encoded]) -> Encoded:
        """Where the text itself spells the placeholder, it gets the ids of those letters."""
        processor, known = self._processor, by_mark(images)
        if not known and processor.family.placeholder not in text:
            return encode(text)
        # The ends of each image and of the text between them, in the text that is tokenised, and in `text`.
        written, ends, own_ends = "", [0], [0]
        runs: list[Iterator[Tokens] | None] = []
        for piece in MARKS.split(text):
            written += processor.text(known[piece]) if piece in known else piece
            ends.append(len(written))
            own_ends.append(own_ends[-1] + len(piece))
            runs.append(iter(processor.runs(known[piece])) if piece in known else None)
        ids, offsets, _ = encode(written)
        offsets = np.array(offsets, np.int64).reshape(-1, 2)
        pieces = np.searchsorted(ends, offsets[:, 0], "right") - 1
        parts: list[Tokens] = []
        counts, start = np.ones(len(offsets), np.int64), 0
        for place in np.flatnonzero(ids == processor.placeholder_id).tolist():
            # A token that strips white space starts before its spelling.
            run = runs[np.searchsorted(ends, written.index(processor.family.placeholder, offsets[place, 0]) + 1) - 1]
            parts += [ids[start:place], next(run) if run else self._spelled]
            counts[place], start = len(parts[-1]), place + 1
        ids = np.concatenate([*parts, ids[start:]])
        is_image = np.array([run is not None for run in (*runs, None)])[pieces] & (offsets[:, 1] > 0)
        is_image &= offsets[:, 1] <= np.array([*ends, 0])[pieces + 1]
        offsets = np.repeat(np.rint(np.interp(offsets, ends, own_ends)).astype(np.int64), counts, axis=0)
        return Encoded(ids, offsets, np.union1d(np.flatnonzero(np.repeat(is_image, counts)), np.flatnonzero(ids < 0)))

    def count(self, sample: Sample) -> int:
        """The tokens of its images, with those that open and close them."""
        tokens = np.concatenate([sample.prompt, *(completion.tokens for completion in sample.completions)])
        return int(((tokens < 0) | np.isin(tokens, self._processor.frame_ids)).sum())

    @cached_property
    def _spelled(self) -> Tokens:
        placeholder = self._processor.family.placeholder
        controls = ControlTokens(self._tokenizer, placeholder)
        return controls.encode(controls.escape(placeholder), after=[self._processor.placeholder_id])
