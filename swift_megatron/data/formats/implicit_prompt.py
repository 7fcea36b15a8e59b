"""Finds the prompt of a pair that spells out both sides in full."""

import os
import re
import unicodedata

from swift_megatron.data.formats.turns import BadRow, Turn, Turns

# Chinese and Japanese put no space between words, so each of their characters counts as one.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_JOINERS = "'’-.,"
# A prompt and its completions.
Split = tuple[Turns, tuple[Turns, ...]]


def split_strings(chosen: str, rejected: str, *, whole_words: bool) -> Split:
    """With `whole_words` the prompt never ends inside a word, since a template puts a turn break there."""
    if chosen == rejected:
        raise BadRow("the chosen and rejected completions are the same")
    sides = chosen, rejected
    # Where one side is the start of the other, it keeps its last word as its completion.
    last = min(len(side.rstrip()) - 1 for side in sides)
    cut = max(0, len(os.path.commonprefix(sides)))
    if whole_words or cut > last:
        cut = max(0, min(cut, last))
        while cut and any(_in_word(side, cut - 1) and _in_word(side, cut) for side in sides):
            cut -= 1
    prompt = chosen[:cut].removesuffix(" ")
    completions = tuple((Turn("assistant", side[len(prompt) :]),) for side in sides)
    return (Turn("user", prompt),) if prompt else (), completions


def split_dialogues(chosen: Turns, rejected: Turns) -> Split:
    if chosen == rejected:
        raise BadRow("the chosen and rejected completions are the same")
    pairs = list(enumerate(zip(chosen, rejected, strict=False)))
    shared = next((index for index, (first, second) in pairs if first != second), None)
    if shared is None:  # One side is the start of the other, and keeps its last assistant turn.
        shared = max((index for index, (turn, _) in pairs if turn.role == "assistant"), default=0)
    if not pairs or chosen[shared].role != "assistant" or rejected[shared].role != "assistant":
        raise BadRow("the chosen and rejected dialogues do not share a prompt")
    return chosen[:shared], (chosen[shared:], rejected[shared:])


def _in_word(text: str, position: int) -> bool:
    """Letters, digits and their accents, and the punctuation inside "don't", "well-known" and "3.14"."""
    if text[position] in _JOINERS:
        return 0 < position < len(text) - 1 and _is_letter(text[position - 1]) and _is_letter(text[position + 1])
    return _is_letter(text[position])


def _is_letter(character: str) -> bool:
    return character == "_" or (unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character))
