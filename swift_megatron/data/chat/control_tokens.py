"""Text to ids and back, where a control token's spelling may be either the token or plain text.

*Escaped* text holds each spelling that is to stay text as letters and digits, which no template or parser acts on.
"""

import copy
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from swift_megatron.data.chat.template import token_pattern
from swift_megatron.types import Tokens

# Every mark that stands for other text starts with this, so in anyone's text it is escaped too.
RESERVED = "zq7f3a9c1q"
_ESCAPE = re.compile(rf"{RESERVED}e([0-9a-f]+)x")
_STRUCTURAL = re.compile(r"</?(think|tool_call|tool_response)>|<[|｜].*>")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_CACHED = 1 << 15


class ControlTokens:
    """The special tokens, and the other added tokens that give a chat its structure."""

    def __init__(self, tokenizer: Any, templates: str) -> None:
        added = {
            index: token
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip()
            and (token.special or token.content in templates or _STRUCTURAL.fullmatch(token.content))
        }
        self.spellings = {index: token.content for index, token in added.items()}
        self.special = {token.content for token in added.values() if token.special}
        self.pattern = token_pattern([*self.spellings.values(), RESERVED])
        # Nothing before one of these changes how it and the text after it are encoded.
        self._starts = {
            each.content for each in added.values() if not (each.lstrip or each.single_word or each.normalized)
        }
        # A copy, as a reward in another thread may turn the tokenizer's padding on.
        self._full = copy.deepcopy(tokenizer.backend_tokenizer)
        self._plain = _bare_copy(self._full)
        self._full.no_padding()
        self._full.no_truncation()
        self._cached = lru_cache(maxsize=4096)(self._encode_piece)

    def escape(self, text: str, trusted: int = 0, allowed: Collection[str] | None = None) -> str:
        """Spellings stay tokens only within the first `trusted` characters, and only if they are `allowed`."""

        def replacement(found: re.Match[str]) -> str:
            stays = found.end() <= trusted and found[0] != RESERVED and (allowed is None or found[0] in allowed)
            return found[0] if stays else f"{RESERVED}e{found[0].encode().hex()}x"

        return self.pattern.sub(replacement, text)

    def encode(self, escaped: str, after: Sequence[int] | Tokens = ()) -> Tokens:
        """The ids that follow the ids `after`. Piece by piece, so that what episodes share is encoded once."""
        starts = [found.start() for found in self.pattern.finditer(escaped) if found[0] in self._starts]
        lead = self.spellings.get(int(after[-1]), "\n") if len(after) else ""
        pieces = [np.zeros(0, np.int32)]
        for start, end in pairwise([0, *starts, len(escaped)]):
            if end > start:
                encode = self._cached if end - start < _LONGEST_CACHED else self._encode_piece
                pieces.append(encode(escaped[start:end], "" if start in starts[:1] or start else lead))
        return np.concatenate(pieces)

    def decode(self, ids: Sequence[int], *, goes_on: bool = False) -> str:
        """Escaped text. If it `goes_on` from other text, it keeps the leading space that some decoders strip."""
        text = self._decode(ids, goes_on)
        if self.pattern.findall(text) == [self.spellings[index] for index in ids if index in self.spellings]:
            return text
        return "".join(
            "".join(map(self.spellings.__getitem__, run))
            if is_control
            else self.escape(self._decode(list(run), goes_on or place > 0))
            for place, (is_control, run) in enumerate(groupby(ids, self.spellings.__contains__))
        )

    def _decode(self, ids: Sequence[int], goes_on: bool) -> str:
        lead = self._cached("a", "").tolist() if goes_on else []
        text = self._full.decode([*lead, *ids], skip_special_tokens=False)
        return text[len(self._full.decode(lead)) :]

    def _encode_piece(self, escaped: str, lead: str) -> Tokens:
        escaped = _SURROGATE.sub("\ufffd", escaped)
        if not _ESCAPE.search(escaped):
            return np.array(_behind(self._full, lead, escaped), np.int32)
        ids: list[int] = []
        start = 0
        tokens = [found for found in self.pattern.finditer(escaped) if found[0] != RESERVED]
        for end, token in [*((found.start(), found[0]) for found in tokens), (len(escaped), "")]:
            text = unescape(escaped[start:end])
            ids += self._spelled_out(_behind(self._plain, "\n" if start or lead else "", text))
            ids += [self._full.token_to_id(token)] if token else []
            start = end + len(token)
        return np.array(ids, np.int32)

    def _spelled_out(self, ids: Iterable[int]) -> list[int]:
        """Some vocabularies reach a control token from plain text too."""
        spelled: list[int] = []
        for index in ids:
            letters = self.spellings.get(index, "")
            spelled += [each for letter in letters for each in _behind(self._plain, "\n", letter)] or [index]
        return spelled


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: bytes.fromhex(found[1]).decode(), text)


def _bare_copy(backend: Tokenizer) -> Tokenizer:
    """One that knows no added token."""
    bare = Tokenizer(backend.model)
    bare.normalizer, bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    return bare


def _behind(backend: Tokenizer, lead: str, text: str) -> list[int]:
    """SentencePiece puts a space before a text, unless something leads it."""
    before, ids = (backend.encode(each, add_special_tokens=False).ids for each in (lead, lead + text))
    return ids[len(before) :] if ids[: len(before)] == before else backend.encode(text, add_special_tokens=False).ids
