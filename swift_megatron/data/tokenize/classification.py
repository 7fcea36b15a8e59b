"""Turns a classifier's row into a bare prompt that holds its whole text, with the target as a column."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.rendering import render_conversation, render_plain, render_prompt
from swift_megatron.data.formats.labels import LabelledTextParser
from swift_megatron.data.formats.rows import Row
from swift_megatron.data.tokenize.encoder import Outcome, RowEncoder
from swift_megatron.data.tokenize.truncation import too_long
from swift_megatron.types import Labels, Sample


class ClassificationEncoder(RowEncoder):
    def __init__(self, config: TrainConfig, tokenizer: Any, max_length: int, labels: Labels) -> None:
        super().__init__(config, tokenizer, "classified", max_length)
        self.labels = labels

    def _parse(self, raw: Any) -> Row:
        return LabelledTextParser(raw, self.renames, self.labels).parse()

    def _samples(self, row: Row, found: Outcome) -> Iterator[Callable[[], Sample]]:
        yield partial(self._sample, row, found)

    def _sample(self, row: Row, found: Outcome) -> Sample:
        conversation = self._conversation(row, row.prompt or row.completions[0], found)
        if not row.prompt:
            # As `tokenizer(text)` gives it to transformers' classifier, without an end token.
            text = row.completions[0][0].content
        elif conversation is None:
            text = render_plain(row.prompt, row.tools, self._eos(), self._config.response_prefix or "").text
        elif row.prompt[-1].role == "assistant":
            text = render_conversation(conversation, found.notes)
        else:
            # As in ms-swift, a chat that awaits an answer is scored at the end of its generation prompt.
            text = render_prompt(conversation, found.notes).text
        return Sample(0, self._builder.prompt(text, plain=conversation is None, images=row.images), columns=row.columns)

    def _cut(self, sample: Sample) -> list[Sample]:
        strategy, length = self._config.truncation_strategy, self.max_length
        if len(sample.prompt) <= length:
            return [sample]
        if strategy == "delete":
            raise too_long(length)
        return [replace(sample, prompt=sample.prompt[-length:] if strategy == "left" else sample.prompt[:length])]
