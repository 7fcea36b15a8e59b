"""Turns one row into token samples: chooses the completions to train, and notes what is left out."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.conversation import Conversation
from swift_megatron.data.chat.formats import ChatFormats
from swift_megatron.data.chat.omissions import texts_of
from swift_megatron.data.chat.rendering import (
    Rendered,
    render_completions,
    render_plain,
    render_plain_prompt,
    render_prompt,
    render_whole,
    thinking_if_needed,
    with_trailing_newline,
)
from swift_megatron.data.chat.template import token_pattern
from swift_megatron.data.formats.columns import plain_renames
from swift_megatron.data.formats.media import MARKS, TAG, as_parts, by_mark
from swift_megatron.data.formats.rows import Row, RowParser
from swift_megatron.data.formats.turns import BadRow, MisfitRow, Turn, Turns, as_json
from swift_megatron.data.images.processor import image_processor_of
from swift_megatron.data.images.rows import image_columns, with_images
from swift_megatron.data.images.sources import Stamp
from swift_megatron.data.io.records import Unreadable
from swift_megatron.data.tokenize.loss_scale import LossScale
from swift_megatron.data.tokenize.samples import CompletionText, SampleBuilder
from swift_megatron.data.tokenize.tokenizer import text_or_file
from swift_megatron.data.tokenize.trees import as_trees, tree_budget
from swift_megatron.data.tokenize.truncation import Dropped, fit
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.types import OWN_RESPONSE_PREFIX, RESPONSE_PREFIX, Sample, SampleKind

_TURNS_AS_TEXT = re.compile(r"""\s*+\[?\s*\{\s*["'](role|content|from)["']\s*:""")
_CHINESE = re.compile("[\u4e00-\u9fff]")


@dataclass
class Outcome:
    """What became of a row: its samples, or the reason that it has none. `bad` tells a fault from a drop by design.

    A fault with a `remedy` stops the run. `image_files` are the paths that were tried for the row's images.
    """

    samples: tuple[Sample, ...] = ()
    shape: str = ""
    notes: list[str] = field(default_factory=list)
    reason: str = ""
    detail: str = ""
    bad: bool = False
    remedy: str = ""
    end_tokens: frozenset[str] = frozenset()
    tools_as_text: bool = False
    image_files: dict[str, Stamp] = field(default_factory=dict)
    has_images: bool = False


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
        # transformers scores a chat at its very last token, so a reward model reads what follows the completion too.
        self.keeps_ending = config.task_spec.scalar_head
        self.renames = plain_renames(config.columns)
        self.system = None if config.system is None else text_or_file(config.system, "system")
        self._config, self._tokenizer = config, tokenizer
        self.plays_episodes = kind == "prompt" and config.plays_episodes
        # An agent, an environment or a scheduler may write the prompt.
        self.needs_prompt = not (
            self.plays_episodes and (config.agent or config.environment_factory or config.multi_turn_scheduler)
        )
        self.formats = None
        if config.use_chat_template:
            self.formats = ChatFormats(tokenizer, config.response_prefix, parses_calls=self.plays_episodes)
        self._arguments = config.template_switches
        self._loss_scale = LossScale.parse(config.loss_scale)
        names = {"{{NAME}}": config.model_name, "{{AUTHOR}}": config.model_author}
        self.placeholders = {placeholder: values for placeholder, values in names.items() if values}
        self._builder = SampleBuilder(config, tokenizer, max_length, scores_last_token=self.keeps_ending)
        self.images = image_processor_of(tokenizer)
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        if self.images and self.images.family.placeholder in self._special:
            self._special.remove(self.images.family.placeholder)
        self._control_tokens: dict[frozenset[str], re.Pattern[str]] = {}
        # Only a plain completion can become several sequences, and `all` would train their shared turns each time.
        self._split = config.split_answers if kind == "completion" and self._loss_scale.base != "all" else False
        self.makes_trees = self._split is not False and config.use_chat_template
        self.tree_budget = tree_budget(config, max_length)

    def encode(self, raw: Any, file: str | None = None) -> Outcome:
        """Relative paths of images may start from the folder of `file`."""
        seen: dict[str, Stamp] = {}
        outcome = self._outcome(raw, file, seen)
        outcome.image_files, outcome.has_images = seen, any(sample.images for sample in outcome.samples)
        return outcome

    def _outcome(self, raw: Any, file: str | None, seen: dict[str, Stamp]) -> Outcome:
        if isinstance(raw, Unreadable):
            return Outcome(reason=raw.reason, bad=raw.bad)
        found = Outcome(notes=list(getattr(raw, "notes", ())))
        kept: list[Sample] = []
        reason = ""
        try:
            row = self._complete(with_images(self._parse(raw), self.images, file, seen))
            found.notes += _unused(row)
            if self.images and any(TAG in turn.content for turn in chain(row.prompt, *row.completions)):
                found.notes.append(f"{TAG} stands for no image, and is read as text")
            for build in self._samples(row, found):
                try:
                    kept += self._fit(build(), found, row)
                except Dropped as error:
                    reason = str(error)
                    # A chat's last assistant turn comes first, and decides for the whole row.
                    if not kept and self.kind != "labelled":
                        break
        except MisfitRow as error:
            return Outcome(reason=error.reason, detail=error.detail, bad=True, remedy=error.remedy)
        except BadRow as error:
            return Outcome(reason=error.reason, detail=error.detail, bad=True)
        except Dropped as error:
            return Outcome(reason=str(error))
        if not kept:
            return Outcome(reason=reason)
        if reason:
            part = "One side of a pair" if self.kind == "labelled" else "An earlier assistant turn"
            found.notes.append(f"{part} is dropped: {reason}")
        if self.kind == "completion":
            kept = as_trees(kept[::-1], self.tree_budget)
            if len(kept) > 1:
                found.notes.append(
                    f"A prefix tree of over {self.tree_budget} tokens is cut into several rows"
                    if self.tree_budget
                    else "Each branch is a row of its own, as in the run that is resumed"
                )
        if row.images:
            kept = [_with_own_images(sample, row) for sample in kept]
        if row.channel is not None:
            kept = [replace(sample, channel=row.channel) for sample in kept]
        return replace(found, samples=tuple(kept), shape=row.shape, notes=list(dict.fromkeys(found.notes)))

    def _parse(self, raw: Any) -> Row:
        return RowParser(
            raw,
            self.kind,
            self.renames,
            templated=self.formats is not None,
            needs_prompt=self.needs_prompt,
            reads_channel=self._config.enable_channel_loss,
        ).parse()

    def _fit(self, sample: Sample, found: Outcome, row: Row) -> list[Sample]:
        chunks = self._cut(sample)
        if chunks[0] is not sample:
            # An answer about an image that is gone would teach the model to make things up.
            if row.images and (tokens := self._builder.image_tokens) and tokens.count(chunks[0]) < tokens.count(sample):
                raise Dropped(f"--max_length {self.max_length} would cut an image off; raise it or lower --max_pixels")
            found.notes.append(f"Cut to --max_length {self.max_length} ({self._config.truncation_strategy})")
        return chunks

    def _cut(self, sample: Sample) -> list[Sample]:
        return fit(sample, self.max_length, self._config.truncation_strategy)

    def _complete(self, row: Row) -> Row:
        """Add `--system`, and fill in `--model_name` and `--model_author`."""
        if row.rejected_prompt:
            row = replace(row, rejected_prompt=self._complete(row.side(1)).prompt)
        if self.system is not None and row.prompt and row.prompt[0].role != "system":
            row = replace(row, prompt=(Turn("system", self.system), *row.prompt))
        if self.placeholders:
            row = replace(row, prompt=self._named(row.prompt), completions=tuple(map(self._named, row.completions)))
        return row

    def _named(self, turns: Turns) -> Turns:
        named = []
        for turn in turns:
            content, language = turn.content, 0 if _CHINESE.search(turn.content) else -1
            for placeholder, values in self.placeholders.items():
                content = content.replace(placeholder, values[language])
            named.append(replace(turn, content=content))
        return tuple(named)

    def _samples(self, row: Row, found: Outcome) -> Iterator[Callable[[], Sample]]:
        """Each is built by a call, so that one may be dropped and the others kept."""
        if self.kind == "prompt":
            yield partial(self._prompt, row, found)
        elif self.kind == "pair":
            yield partial(
                self._builder.pair,
                [next(self._texts(row.side(index), side, found)) for index, side in enumerate(row.completions)],
                row.margin,
            )
        elif self.kind == "labelled":
            labels = (True, False) if len(row.completions) == 2 else (row.label,)
            for index, (completion, label) in enumerate(zip(row.completions, labels, strict=True)):
                yield partial(self._builder.single, next(self._texts(row.side(index), completion, found)), label)
        elif row.label is False:
            raise Dropped("labelled undesirable, and this task learns from good completions only")
        else:
            if len(row.completions) == 2:
                found.notes.append("Only the chosen completion of a pair is trained")
            yield from (
                partial(self._builder.single, text, None) for text in self._texts(row, row.completions[0], found)
            )

    def _prompt(self, row: Row, found: Outcome) -> Sample:
        shown = row.prompt
        if not self.needs_prompt and not any(turn.role != "system" and turn.content.strip() for turn in shown):
            # A sample needs some token, though an episode renders its own prompts.
            shown = (*(turn for turn in shown[:1] if turn.role == "system"), Turn("user", "?"))
        conversation = self._conversation(replace(row, prompt=shown), shown, found)
        if conversation:
            rendered = render_prompt(conversation, found.notes)
        else:
            rendered = render_plain_prompt(shown, row.tools, self._eos(), self._config.response_prefix or "")
        found.end_tokens |= rendered.end_tokens
        tokens = self._builder.prompt(rendered.text, plain=not conversation, images=row.images)
        turns = [turn.as_message() for turn in row.prompt]
        if known := by_mark(row.images):
            marks = [mark for turn in row.prompt for mark in MARKS.findall(turn.content) if mark in known]
            row = replace(row, columns=row.columns | image_columns(row, [known[mark] for mark in marks]))
            for turn in turns:
                turn["content"] = as_parts(turn["content"], known) if MARKS.search(turn["content"]) else turn["content"]
        # Rewards add the completion to `messages`, and find a prefill in the completion's opening.
        columns = {"messages": turns[:-1] if shown[-1].prefill else turns, "prompt": turns, **row.columns}
        if RESPONSE_PREFIX in columns:
            columns[OWN_RESPONSE_PREFIX] = columns.pop(RESPONSE_PREFIX)
        if rendered.opening:
            columns[RESPONSE_PREFIX] = rendered.opening
        return Sample(0, tokens, columns=columns)

    def _conversation(self, row: Row, turns: Turns, found: Outcome) -> Conversation | None:
        """None if the turns do not go through a template."""
        conversation, structure = None, frozenset[str]()
        if row.prompt and self.formats:
            chat = self.formats.for_row(turns, bool(row.tools))
            conversation = Conversation(chat, turns, row.tools, self._arguments | row.template_arguments)
            structure = chat.endings.structure
            found.tools_as_text |= chat.tools_as_text
            if chat.tools_as_text:
                found.notes.append("The chat template does not show all of tool use, so the rest is written as text")
        elif row.tools or any(turn.calls or turn.role == "tool" for turn in turns):
            found.notes.append("Without a chat template, tool use is written as text")
        source = conversation.chat.template.source if conversation else ""
        found.notes += [
            f"Template arguments not used: {key[:60]}" for key in row.template_arguments if key not in source
        ]
        if structure not in self._control_tokens:
            self._control_tokens[structure] = token_pattern([*self._special, *structure])
        texts = [text for turn in turns for text in texts_of(turn)]
        texts += [as_json(row.tools)] if row.tools else []
        if typed := next(filter(None, map(self._control_tokens[structure].search, texts)), None):
            found.notes.append(f"Special tokens in the text are read as control tokens: {typed[0]}")
        return conversation

    def _texts(self, row: Row, completion: Turns, found: Outcome) -> Iterator[CompletionText]:
        turns = row.prompt + completion
        weights = self._completion_weights(row, turns, found.notes)
        # Where every token is trained, a completion of weight 0 must be found too.
        wanted = [index for index, weight in weights.items() if weight or self._loss_scale.base == "all"]
        if not wanted and not self.keeps_ending:
            raise Dropped("no token is left to train on")
        wanted = wanted or list(weights)
        conversation = self._conversation(row, turns, found)
        texts: Iterator[Rendered]
        if conversation is None:
            shown = turns if self.keeps_ending else turns[: wanted[-1] + 1]
            texts = iter([render_plain(shown, row.tools, self._eos(), self._config.response_prefix or "")])
        elif self.keeps_ending:
            texts = iter([render_whole(conversation, wanted, found.notes)])
        else:
            if self.kind == "pair":  # Both sides need the same prompt.
                conversation = thinking_if_needed(conversation, [side[-1] for side in row.completions], found.notes)
            texts = render_completions(conversation, wanted, found.notes, split=self._split)
            if "trailing_newline" in self._loss_scale.modifiers:
                texts = (with_trailing_newline(each, conversation) for each in texts)
        for rendered in texts:
            found.end_tokens |= rendered.end_tokens
            yield CompletionText(rendered, weights, plain=conversation is None, images=row.images)

    def _completion_weights(self, row: Row, turns: Turns, notes: list[str]) -> dict[int, float]:
        weights = {}
        for index, turn in enumerate(turns):
            if turn.role != "assistant":
                continue
            weight = self._loss_scale.weight(turn, in_prompt=index < len(row.prompt), train_history=row.train_history)
            if index == 0 and row.prompt and self.formats:
                if weight and self._loss_scale.base != "all":
                    notes.append("An assistant turn that opens the chat has no prompt, and is not trained")
                continue
            if weight and turn.is_empty:
                notes.append("An empty assistant turn is not trained")
            weights[index] = 0.0 if turn.is_empty else weight
        if turns[-1].role != "assistant" and not self.keeps_ending:
            notes.append("Turns after the last assistant turn are not used")
        return weights

    def _eos(self) -> str:
        if not self._tokenizer.eos_token:
            raise ModelError("The tokenizer has no eos_token to end a text with. Set one in tokenizer_config.json.")
        return self._tokenizer.eos_token


def _with_own_images(sample: Sample, row: Row) -> Sample:
    tokens = np.concatenate([sample.prompt, *(completion.tokens for completion in sample.completions)])
    return replace(sample, images=tuple(image for image in row.images if image.ids[0] in tokens))


def _unused(row: Row) -> list[str]:
    keys = dict.fromkeys(key for turns in (row.prompt, *row.completions) for turn in turns for key in turn.unused)
    groups = {"Columns not used": row.unused, "Keys of a turn not used": tuple(keys)}
    notes = list(row.notes)
    if any(turn.role != "tool" and _TURNS_AS_TEXT.match(turn.content) for turn in chain(row.prompt, *row.completions)):
        notes.append("A string that looks like chat turns is read as text")
    return [*notes, *(f"{title}: {name[:60]}" for title, names in groups.items() for name in names)]
