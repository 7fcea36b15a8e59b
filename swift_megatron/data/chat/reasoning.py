"""Reasoning: where a template wants it, and how a completion goes on from a prompt that opens or closes it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from swift_megatron.data.chat.template import MARK, Message, Template, after_mark, between_marks, message
from swift_megatron.data.formats.turns import REASONING_KEYS, Turn

OPEN, CLOSE = "<think>", "</think>"
THINK_TAG = re.compile("</?think>")
_EMPTY_BLOCK = re.compile(r"\A\s*(?:<think>\s*)?</think>\s*")
_OPENS_BLOCK = re.compile(r"\A\s*<think>\s*")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
THINKING = {"enable_thinking": True, "thinking": True}


@dataclass(frozen=True)
class ReasoningForm:
    """Attributes:
    key: The key of a turn that the template reads reasoning from, if any.
    reads_tags: Whether reasoning may stay in a turn's content, between think tags.
    has_tags: Whether the template knows think tags at all.
    """

    key: str | None
    reads_tags: bool
    has_tags: bool

    @classmethod
    def of(cls, template: Template, calling: Message) -> "ReasoningForm":
        """`calling` is a turn with a tool call, the only kind whose reasoning some templates show."""

        def probe(completion: Message) -> str:
            return after_mark(template.probe([message("user", MARK), completion], (), THINKING))

        turns = message("assistant", "answer"), calling
        shown = (key for key in REASONING_KEYS for turn in turns if "Because" in probe(turn | {key: "Because"}))
        tagged = probe(message("assistant", f"{OPEN}Because{CLOSE}answer"))
        has_tags = CLOSE in template.source or OPEN in template.source
        return cls(next(shown, None), "Because" in tagged and tagged.count(CLOSE) < 2, has_tags)

    def placed(self, turn: Turn) -> Turn:
        """The turn with its reasoning in the content or apart from it, as the template needs."""
        if turn.role != "assistant":
            return turn
        if turn.reasoning and not self.key and self.has_tags and CLOSE not in turn.content:
            return turn.with_reasoning("", reasoning_block(turn) + turn.content)
        if self.key and not self.reads_tags and not turn.reasoning and CLOSE in turn.content:
            reasoning, _, content = turn.content.partition(CLOSE)
            return turn.with_reasoning(_OPENS_BLOCK.sub("", reasoning).rstrip("\n"), content.lstrip("\n"))
        return turn

    def keyed(self, written: Message) -> Message:
        if self.key and "reasoning_content" in written:
            return written | {self.key: written["reasoning_content"]}
        return written


def has_reasoning(turn: Turn) -> bool:
    return bool(turn.reasoning.strip() or THINK_TAG.sub("", turn.content.rpartition(CLOSE)[0]).strip())


def visible_text(turn: Turn) -> str:
    return turn.content.rpartition(CLOSE)[2] if turn.role == "assistant" else turn.content


def reasoning_block(turn: Turn) -> str:
    """All that comes before the turn's visible text, with think tags."""
    tagged = turn.content[: len(turn.content) - len(visible_text(turn).lstrip())] if CLOSE in turn.content else ""
    return f"{OPEN}\n{turn.reasoning.strip()}\n{CLOSE}\n\n" * bool(turn.reasoning) + tagged


def without_empty_block(completion: str) -> str:
    return _EMPTY_BLOCK.sub("", completion)


def opens_reasoning(opening: str) -> bool:
    return opening.rfind(OPEN) > opening.rfind(CLOSE)


def find_opening(template: Template, arguments: Mapping[str, Any]) -> str:
    """The text with which the generation prompt opens the completion: what follows the assistant's own header."""
    question, completion = message("user", MARK), message("assistant", MARK)
    asked = after_mark(template.probe([question], (), arguments, generation_prompt=True))
    completed = between_marks(template.probe([question, completion, question, completion], (), arguments))
    header = shared_header(asked, completed)
    tag = THINK_TAG.search(asked)
    return asked[min(header, tag.start()) if tag else header :]


def shared_header(header: str, text: str) -> int:
    """How much of `header` starts `text`. A header may go on with `<think>` where a text starts with `<table>`."""
    shared = os.path.commonprefix([header, text[: len(header)]])
    return len(shared if shared == header else _UNFINISHED_TAG.sub("", shared))


def behind_opening(opening: str, completion: str) -> tuple[str, bool]:
    """What is left to generate of a completion after the opening, and whether an empty reasoning had to be closed."""
    if not opens_reasoning(opening) and opening.strip():
        completion = without_empty_block(completion)
    if opening.strip() and completion.lstrip().startswith(opening.lstrip()):
        return completion.lstrip().removeprefix(opening.lstrip()), False
    if not opens_reasoning(opening):
        return completion, False
    if CLOSE in completion or _OPENS_BLOCK.match(completion):
        return _OPENS_BLOCK.sub("", completion), False
    return ("\n" if opening.endswith("\n") else "") + f"{CLOSE}\n\n{completion}", True


def trl_training_source(source: str) -> str | None:
    """TRL's variant of a template that it knows, which keeps the reasoning of a completion."""
    # This imports torch, so it is asked only once a template has lost some reasoning.
    from trl.chat_template_utils import get_training_chat_template

    try:
        return get_training_chat_template(SimpleNamespace(chat_template=source), require_prefix_preservation=False)
    except ValueError:
        return None
