"""Token samples, as format 1 made them."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.rendering import Rendered
from swift_megatron.data.formats.rows import Row
from swift_megatron.data.formats.turns import Turns
from swift_megatron.data.tokenize.encoder import Outcome, RowEncoder
from swift_megatron.data.tokenize.samples import CompletionText, SampleBuilder
from swift_megatron.data.tokenize.truncation import Dropped
from swift_megatron.data.v1.rows import RowParserV1
from swift_megatron.data.v1.template import ChatTemplate, render_plain
from swift_megatron.types import Sample, SampleKind


class _BuilderV1(SampleBuilder):
    def _needed(self, texts: Sequence[str]) -> list[tuple[int, int]]:
        return [(0, len(text)) for text in texts]

    def _first_stretch(self, stretch: slice, span: slice) -> slice:
        return stretch


class EncoderV1(RowEncoder):
    def __init__(self, config: TrainConfig, tokenizer: Any, kind: SampleKind, max_length: int) -> None:
        super().__init__(config, tokenizer, kind, max_length)
        self._chat = ChatTemplate(tokenizer, self._arguments)
        self._builder = _BuilderV1(config, tokenizer, max_length, scores_last_token=self.keeps_ending)

    def _parse(self, raw: Any) -> Row:
        return RowParserV1(raw, self.kind, self.renames).parse()

    def _samples(self, row: Row, found: Outcome) -> Iterator[Callable[[], Sample]]:
        """All are built first, so a side with nothing to train drops the whole row."""
        return (partial(copy, sample) for sample in self._whole_samples(row))

    def _whole_samples(self, row: Row) -> list[Sample]:
        if self.kind == "prompt":
            plain, messages = not self.formats, [turn.as_message() for turn in row.prompt]
            text = render_plain(row.prompt, row.tools, self._eos())[0] if plain else self._chat.render_prompt(row)
            columns = {"messages": messages, "prompt": messages, **row.columns}
            return [Sample(0, self._builder.prompt(text, plain=plain), columns=columns)]
        if self.kind == "pair":
            return [self._builder.pair([self._text(row, completion) for completion in row.completions], row.margin)]
        if self.kind != "labelled" and row.label is False:
            raise Dropped("labelled undesirable")
        labels = (None,) if self.kind != "labelled" else (True, False) if len(row.completions) == 2 else (row.label,)
        sides = zip(row.completions, labels, strict=False)
        return [self._builder.single(self._text(row, side), label) for side, label in sides]

    def _text(self, row: Row, completion: Turns) -> CompletionText:
        turns, plain = row.prompt + completion, not (row.prompt and self.formats)
        text, spans = render_plain(turns, row.tools, self._eos()) if plain else self._chat.render(row, turns)
        weights = {
            index: self._loss_scale.weight(turn, in_prompt=index < len(row.prompt), train_history=row.train_history)
            for index, turn in enumerate(turns)
            if turn.role == "assistant"
        }
        return CompletionText(Rendered(text, dict(zip(weights, spans, strict=True))), weights, plain)
