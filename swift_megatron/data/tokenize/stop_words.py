"""`--stop_words`: finds the token with which a completion's text first holds one."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

_BLOCK = 32


class StopWords:
    """A sampler asks again as a completion grows, so it is decoded in blocks, each finished block only once."""

    def __init__(self, tokenizer: Any, words: Sequence[str]) -> None:
        self._decode, self._words = tokenizer.backend_tokenizer.decode, tuple(words)
        # A word has at most one token for each byte. One more keeps a decoder from stripping its leading space.
        self._overlap = max(len(word.encode()) for word in words) + 1
        self._holds_word = lru_cache(maxsize=1 << 15)(self._search)

    def __call__(self, tokens: Sequence[int]) -> int | None:
        """How many of the tokens it takes to complete a stop word; None if they hold none."""
        tokens = tuple(tokens)
        for block in range(0, len(tokens), _BLOCK):
            start = max(0, block - self._overlap)
            window = tokens[start : block + _BLOCK]
            if self._holds_word(window):
                return start + self._shortest(window)
        return None

    def _shortest(self, window: tuple[int, ...]) -> int:
        return bisect_left(range(len(window)), True, key=lambda length: self._holds_word(window[:length]))

    def _search(self, tokens: tuple[int, ...]) -> bool:
        text = self._decode(list(tokens), skip_special_tokens=False)
        return any(word in text for word in self._words)
