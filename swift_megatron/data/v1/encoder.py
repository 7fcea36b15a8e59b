"""Token samples, as format 1 made them."""

from bisect import bisect_left, bisect_right
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.formats.rows import Row
from swift_megatron.data.formats.turns import BadRow, Turns
from swift_megatron.data.tokenize.encoder import Outcome, RowEncoder
from swift_megatron.data.tokenize.truncation import Dropped, first_trained, fit, split_at
from swift_megatron.data.v1.rows import normalise_row
from swift_megatron.data.v1.template import ChatTemplate, Rendered, render_plain
from swift_megatron.errors import ModelError
from swift_megatron.types import Floats, Sample, SampleKind, Tokens

_start, _end = itemgetter(0), itemgetter(1)


@dataclass(frozen=True)
class _Tokenised:
    tokens: Tokens
    weights: Floats
    first_character: int


class EncoderV1(RowEncoder):
    def __init__(self, config: TrainConfig, tokenizer: Any, kind: SampleKind, max_length: int) -> None:
        super().__init__(config, tokenizer, kind, max_length)
        self._chat = ChatTemplate(tokenizer, config.enable_thinking)
        self._backend = tokenizer.backend_tokenizer

    def encode(self, raw: Any) -> Outcome:
        kept: list[Sample] = []
        try:
            for sample in self._whole_samples(self._complete(normalise_row(raw, self.kind, self.renames))):
                with suppress(Dropped):
                    kept += fit(sample, self.max_length, self._config.truncation_strategy)
        except BadRow as error:
            return Outcome(reason=error.reason, bad=True)
        except Dropped:
            pass
        return Outcome(tuple(kept), reason="" if kept else "dropped")

    def _whole_samples(self, row: Row) -> list[Sample]:
        if self.kind == "prompt":
            return [self._prompt_v1(row)]
        if self.kind == "pair":
            return [self._pair_v1(row)]
        if self.kind == "labelled":
            labels = (True, False) if len(row.answers) == 2 else (row.label,)
            return [self._single_v1(row, answer, label) for answer, label in zip(row.answers, labels, strict=True)]
        if row.label is False:
            raise Dropped("labelled undesirable, and this task learns from good answers only")
        return [self._single_v1(row, row.answers[0], None)]

    def _prompt_v1(self, row: Row) -> Sample:
        if self._config.use_chat_template:
            rendered = self._chat.render_prompt(row.prompt, row.tools, row.template_arguments)
        else:
            rendered = self._render_plain_v1(row.prompt, row)
        tokens = self._encode_v1(rendered.text, plain=not self._config.use_chat_template).ids
        if not tokens:
            raise BadRow("the prompt is empty")
        messages = [turn.as_message() for turn in row.prompt]
        columns = {"messages": messages, "prompt": messages, **row.columns}
        return Sample(0, np.array(tokens, np.int32), columns=columns)

    def _single_v1(self, row: Row, answer: Turns, label: bool | None) -> Sample:
        whole = self._tokenise_v1(row, answer)
        cut = first_trained(whole.weights)
        return Sample(0, whole.tokens[:cut], (split_at(whole.tokens, whole.weights, cut),), label)

    def _pair_v1(self, row: Row) -> Sample:
        chosen, rejected = sides = [self._tokenise_v1(row, answer) for answer in row.answers]
        if np.array_equal(chosen.tokens, rejected.tokens):
            raise BadRow("the chosen and rejected answers are the same", "once the chat template has rendered them")
        cut = min(_shared_length(chosen.tokens, rejected.tokens), *(first_trained(side.weights) for side in sides))
        if cut == 0:
            raise BadRow("the prompt is too short to keep a token of its own")
        if chosen.first_character == rejected.first_character:
            # One answer merged with the prompt's last token. Both are scored from there, so that they stay comparable.
            for side in sides:
                first = first_trained(side.weights)
                side.weights[cut:first] = side.weights[first : first + 1].sum()
        answers = tuple(split_at(side.tokens, side.weights, cut) for side in sides)
        return Sample(0, chosen.tokens[:cut], answers, margin=row.margin)

    def _tokenise_v1(self, row: Row, answer: Turns) -> _Tokenised:
        turns = row.prompt + answer
        plain = not (row.prompt and self._config.use_chat_template)
        if plain:
            rendered = self._render_plain_v1(turns, row)
        else:
            rendered = self._chat.render(turns, row.tools, row.template_arguments)
        encoding = self._encode_v1(rendered.text, plain)
        tokens, offsets = np.array(encoding.ids, np.int32), encoding.offsets
        # Tokens that the tokenizer adds by itself at the end have no characters, and would break the search.
        while plain and offsets and offsets[-1] == (0, 0):
            offsets.pop()

        def touching(start: int, end: int) -> slice:
            return slice(bisect_right(offsets, start, key=_end), bisect_left(offsets, end, key=_start))

        def within(start: int, end: int) -> slice:
            return slice(bisect_left(offsets, start, key=_start), bisect_right(offsets, end, key=_end))

        weights = np.full(len(tokens), float(self._loss_scale.base == "all"), np.float32)
        first_character = -1
        answers = [(index, turn) for index, turn in enumerate(turns) if turn.role == "assistant"]
        for (index, turn), (start, end) in zip(answers, rendered.spans, strict=True):
            weight = self._loss_scale.weight(turn, in_prompt=index < len(row.prompt), train_history=row.train_history)
            span = touching(start, end)
            if plain and start and weight and first_character < 0:
                # As in TRL, the answer starts where the ids stop being those of the prompt alone.
                alone = np.array(self._encode_v1(rendered.text[:start], plain).ids, np.int32)
                span = slice(min(span.start, _shared_length(alone, tokens)), span.stop)
            weights[span] = weight
            if weight and first_character < 0:
                first_character = start
            for begin, stop, factor in self._loss_scale.factors(rendered.text[start:end]):
                weights[(touching if factor else within)(start + begin, start + stop)] *= factor
                if not factor and start + begin == first_character:
                    first_character = start + stop
        weights[span.stop :] = 0.0
        if self.keeps_ending:
            weights[-1] = 1.0
        return _Tokenised(tokens, weights, first_character)

    def _render_plain_v1(self, turns: Turns, row: Row) -> Rendered:
        if not self._tokenizer.eos_token:
            raise ModelError("The tokenizer has no eos_token to end a text with. Set one in tokenizer_config.json.")
        return render_plain(turns, row.tools, self._tokenizer.eos_token)

    def _encode_v1(self, text: str, plain: bool) -> Any:
        """A template writes its own BOS; plain text gets the tokenizer's, unless it already starts with one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRow("the text holds half of a surrogate pair", ascii(text[error.start])) from None
        add_special_tokens = plain and not text.startswith(self._tokenizer.bos_token or ())
        return self._backend.encode(text, add_special_tokens=add_special_tokens)


def _shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
