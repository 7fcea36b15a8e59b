"""Tokenises text, at a cost that follows the tokens that are kept and not the size of the row."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from swift_megatron.data.formats.turns import BadRow
from swift_megatron.types import Tokens

# A tokenizer takes some hundred bytes for each character, so a longer text is encoded in chunks of this size.
_CHUNK = 1 << 17
# Tokens at an edge differ, so this many characters are read round a chunk, and this many tokens kept beyond a cut.
_CONTEXT, _MARGIN = 2048, 256
_IMAGE_PLACEHOLDER = "<image_soft_token>"


def text_vocab_size(tokenizer: Any) -> int:
    """The ids that text can have. Gemma 3's last id stands for an image, and its text models have no row for it."""
    size = len(tokenizer)
    return size - 1 if tokenizer.convert_ids_to_tokens(size - 1) == _IMAGE_PLACEHOLDER else size


class Encoded(NamedTuple):
    """`offsets` holds the (start, end) characters of each token, apart from those that the tokenizer appends.

    `of_images` holds the places of the tokens that stand for images, and of those that frame them.
    """

    ids: Tokens
    offsets: Any
    of_images: Any = ()


class TextEncoder:
    def __init__(self, tokenizer: Any, *, private: bool, reads_images: bool = False) -> None:
        """A `private` copy is for a thread that encodes while rewards may turn the tokenizer's padding on."""
        self._bos = tokenizer.bos_token or ()
        self._has_placeholder = not reads_images and text_vocab_size(tokenizer) < len(tokenizer)
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer) if private else tokenizer.backend_tokenizer
        # A tokenizer.json may carry padding or truncation, which transformers too turns off before it encodes.
        self._backend.no_padding()
        self._backend.no_truncation()

    def encode(self, text: str, *, plain: bool) -> Encoded:
        """A template writes its own BOS; plain text gets the tokenizer's, unless it already starts with one."""
        special = plain and not text.startswith(self._bos)
        if len(text) > 2 * _CHUNK and (encoded := self._in_chunks(text, special)):
            return encoded
        encoding = self._encode(text, special)
        offsets = encoding.offsets
        while special and offsets and offsets[-1] == (0, 0):
            offsets.pop()
        return Encoded(np.array(encoding.ids, np.int32), offsets)

    def enough_characters(self, text: str, tokens: int, *, from_end: bool) -> int:
        """How many characters at one end of the text give well over `tokens` tokens; all of them if it is short."""
        size = 8 * (tokens + _MARGIN)
        while 2 * size < len(text):
            if len(self.encode(text[-size:] if from_end else text[:size], plain=False).ids) > tokens + _MARGIN:
                return size
            size *= 2
        return len(text)

    def _encode(self, text: str, special: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRow("the text holds half of a surrogate pair", ascii(text[error.start])) from None
        if self._has_placeholder and _IMAGE_PLACEHOLDER in text:
            raise BadRow("the text holds an image's placeholder, and the model reads only text", _IMAGE_PLACEHOLDER)
        return self._backend.encode(text, add_special_tokens=special)

    def _in_chunks(self, text: str, special: bool) -> Encoded | None:
        """None if two chunks disagree about the tokens where they meet, as they may inside one endless word."""
        before, after = added_ids(self._backend) if special else ([], [])
        ids, offsets = [np.array(before, np.int32)], [np.zeros((len(before), 2), np.int32)]
        origin, start, overlap = 0, 0, np.zeros((0, 2), np.int32)
        while True:
            stop = start + _CHUNK + _CONTEXT
            encoding = self._encode(text[origin:stop], False)
            chunk = np.array(encoding.ids, np.int32)
            places = origin + np.array(encoding.offsets, np.int32).reshape(-1, 2)
            first, last, context = np.searchsorted(places[:, 0], [start, stop - _CONTEXT, stop - 2 * _CONTEXT])
            if not np.array_equal(places[first : first + len(overlap)], overlap):
                return None
            if stop >= len(text):
                ids += [chunk[first:], np.array(after, np.int32)]
                return Encoded(np.concatenate(ids), np.concatenate([*offsets, places[first:]]))
            if not first <= context < last < len(chunk):
                return None
            ids.append(chunk[first:last])
            offsets.append(places[first:last])
            origin, start, overlap = int(places[context, 0]), int(places[last, 0]), places[last : last + 8]


def added_ids(backend: Any) -> tuple[Sequence[int], Sequence[int]]:
    """What the tokenizer puts before and after a text."""
    sample = backend.encode("a")
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
