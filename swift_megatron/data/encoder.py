"""Turns one row into token samples."""

import copy
import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.columns import plain_renames
from swift_megatron.data.loss_scale import LossScale
from swift_megatron.data.rows import Row, Turns, normalise_row
from swift_megatron.data.template import ChatTemplate, Rendered, render_plain
from swift_megatron.data.tokenizer import text_or_file
from swift_megatron.data.truncation import Dropped, first_trained, fit, split_at
from swift_megatron.data.turns import BadRow, Turn
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.types import Floats, Sample, SampleKind, Tokens

_start, _end = itemgetter(0), itemgetter(1)
_CHINESE = re.compile("[\u4e00-\u9fff]")


@dataclass(frozen=True)
class Outcome:
    """What became of a row: its samples, or the reason that it has none. `bad` tells a fault from a drop by design."""

    samples: tuple[Sample, ...] = ()
    shape: str = ""
    notes: tuple[str, ...] = ()
    reason: str = ""
    detail: str = ""
    bad: bool = False


@dataclass(frozen=True)
class _Tokenised:
    tokens: Tokens
    weights: Floats
    first_character: int


class RowEncoder:
    def __init__(self, config: TrainConfig, tokenizer: Any, kind: SampleKind, max_length: int) -> None:
        if not tokenizer.is_fast:
            raise ModelError("The tokenizer cannot map tokens to characters. Add a tokenizer.json to the model folder.")
        strategies = {"prompt": ("delete", "left"), "text": ("delete", "left", "right", "split")}
        allowed = strategies.get(kind, ("delete", "left", "right"))
        if config.truncation_strategy not in allowed:
            raise ConfigError(
                f"--truncation_strategy {config.truncation_strategy} would cut off the part of a row that this task "
                f"needs. Use one of {', '.join(allowed)}."
            )
        self.kind, self.max_length = kind, max_length
        # transformers scores a chat at its very last token, so a reward model reads what follows the answer too.
        self.keeps_ending = config.task == "rm"
        self.renames = plain_renames(config.columns)
        self.system = None if config.system is None else text_or_file(config.system, "system")
        self._config, self._tokenizer = config, tokenizer
        self._template = ChatTemplate(tokenizer, config.enable_thinking)
        self._loss_scale = LossScale.parse(config.loss_scale)
        names = {"{{NAME}}": config.model_name, "{{AUTHOR}}": config.model_author}
        self.placeholders = {placeholder: values for placeholder, values in names.items() if values}
        # A tokenizer.json may carry padding or truncation, which transformers too turns off before it encodes.
        # A stream encodes while rewards run, and they may turn either on again.
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer) if config.streaming else tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()

    def encode(self, raw: Any) -> Outcome:
        notes: list[str] = []
        try:
            row = self._complete(normalise_row(raw, self.kind, self.renames))
            if row.unused:
                notes.append(f"Columns not used: {', '.join(row.unused[:12])[:200]}")
            samples = self._samples(row, notes)
        except BadRow as error:
            return Outcome(reason=error.reason, detail=error.detail, bad=True)
        except Dropped as error:
            return Outcome(reason=str(error))
        kept: list[Sample] = []
        reason = ""
        for sample in samples:
            try:
                pieces = fit(sample, self.max_length, self._config.truncation_strategy)
            except Dropped as error:
                reason = str(error)
                continue
            if pieces[0] is not sample:
                notes.append(f"Cut to --max_length {self.max_length} ({self._config.truncation_strategy})")
            kept += pieces
        if kept and reason:
            notes.append(f"One side of a pair is dropped: {reason}")
        return Outcome(tuple(kept), row.shape, tuple(dict.fromkeys(notes)), "" if kept else reason)

    def _complete(self, row: Row) -> Row:
        """Add `--system`, and fill in `--model_name` and `--model_author`."""
        if self.system is not None and row.prompt and row.prompt[0].role != "system":
            row = replace(row, prompt=(Turn("system", self.system), *row.prompt))
        if self.placeholders:
            row = replace(row, prompt=self._named(row.prompt), answers=tuple(map(self._named, row.answers)))
        return row

    def _named(self, turns: Turns) -> Turns:
        named = []
        for turn in turns:
            content, language = turn.content, 0 if _CHINESE.search(turn.content) else -1
            for placeholder, values in self.placeholders.items():
                content = content.replace(placeholder, values[language])
            named.append(replace(turn, content=content))
        return tuple(named)

    def _samples(self, row: Row, notes: list[str]) -> list[Sample]:
        if self.kind == "prompt":
            return [self._prompt(row, notes)]
        if self.kind == "pair":
            return [self._pair(row, notes)]
        if self.kind == "labelled":
            labels = (True, False) if len(row.answers) == 2 else (row.label,)
            return [self._single(row, answer, label, notes) for answer, label in zip(row.answers, labels, strict=True)]
        if row.label is False:
            raise Dropped("labelled undesirable, and this task learns from good answers only")
        if len(row.answers) == 2:
            notes.append("Only the chosen answer of a pair is trained")
        return [self._single(row, row.answers[0], None, notes)]

    def _prompt(self, row: Row, notes: list[str]) -> Sample:
        if self._config.use_chat_template:
            rendered = self._template.render_prompt(row.prompt, row.tools, row.template_arguments)
        else:
            rendered = self._render_plain(row.prompt, row)
        notes += rendered.notes
        tokens = self._encode(rendered.text, plain=not self._config.use_chat_template).ids
        if not tokens:
            raise BadRow("the prompt is empty")
        messages = [turn.as_message() for turn in row.prompt]
        columns = {"messages": messages, "prompt": messages, **row.columns}
        return Sample(0, np.array(tokens, np.int32), columns=columns)

    def _single(self, row: Row, answer: Turns, label: bool | None, notes: list[str]) -> Sample:
        whole = self._tokenise(row, answer, notes)
        cut = first_trained(whole.weights)
        return Sample(0, whole.tokens[:cut], (split_at(whole.tokens, whole.weights, cut),), label)

    def _pair(self, row: Row, notes: list[str]) -> Sample:
        chosen, rejected = sides = [self._tokenise(row, answer, notes) for answer in row.answers]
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

    def _tokenise(self, row: Row, answer: Turns, notes: list[str]) -> _Tokenised:
        turns = row.prompt + answer
        plain = not (row.prompt and self._config.use_chat_template)
        if plain:
            rendered = self._render_plain(turns, row)
        else:
            rendered = self._template.render(turns, row.tools, row.template_arguments)
        notes += rendered.notes
        encoding = self._encode(rendered.text, plain)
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
                alone = np.array(self._encode(rendered.text[:start], plain).ids, np.int32)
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

    def _render_plain(self, turns: Turns, row: Row) -> Rendered:
        if not self._tokenizer.eos_token:
            raise ModelError("The tokenizer has no eos_token to end a text with. Set one in tokenizer_config.json.")
        return render_plain(turns, row.tools, self._tokenizer.eos_token)

    def _encode(self, text: str, plain: bool) -> Any:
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
