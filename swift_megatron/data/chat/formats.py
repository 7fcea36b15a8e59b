"""A model's chat template as training uses it: with any additions, and with what is known about it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from swift_megatron.data.chat.edits import with_response_prefix, with_string_content, with_tools_as_text
from swift_megatron.data.chat.endings import Endings
from swift_megatron.data.chat.parsers import FallbackParser, ReplyParser, find_parser
from swift_megatron.data.chat.reasoning import THINKING, ReasoningForm, find_opening, trl_training_source
from swift_megatron.data.chat.template import MARK, Message, Template, after_mark, message
from swift_megatron.data.chat.tool_forms import SAMPLE_CALL, SAMPLE_TOOLS, ToolForms
from swift_megatron.data.formats.turns import Turn
from swift_megatron.errors import ConfigError

_MOST_OPENINGS = 64


def text_template(tokenizer: Any, source: str) -> Template:
    """The template, made to take a turn's content as a string if it does not."""
    own = Template(tokenizer, source)
    if MARK in own.probe([message("user", MARK)], generation_prompt=True):
        return own
    adapted = Template(tokenizer, with_string_content(source))
    return adapted if MARK in adapted.probe([message("user", MARK)], generation_prompt=True) else own


class ChatFormat:
    """With `tools_as_text`, the template is given a way to write the parts of tool use that it lacks.

    With `parses_calls`, it lacks all of them if no parser can read the calls that it writes.
    """

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        response_prefix: str | None,
        *,
        tools_as_text: bool,
        parses_calls: bool = False,
    ) -> None:
        self._tokenizer, self._source, self._parses_calls = tokenizer, source, parses_calls
        self._prefix, self.tools_as_text = response_prefix, tools_as_text
        self._openings: dict[str, str] = {}

    @cached_property
    def _own(self) -> Template:
        return text_template(self._tokenizer, self._source)

    @cached_property
    def template(self) -> Template:
        source = self._with_tools(self._own.source)
        if self._prefix is not None:
            switches: tuple[dict[str, bool], ...] = ({}, THINKING, dict.fromkeys(THINKING, False))
            source = with_response_prefix(source, self._prefix, (find_opening(self._own, each) for each in switches))
        return Template(self._tokenizer, source)

    @cached_property
    def trl_template(self) -> Template | None:
        source = trl_training_source(self._source)
        return Template(self._tokenizer, self._with_tools(source)) if source else None

    @cached_property
    def tool_forms(self) -> ToolForms:
        if self._parses_calls and self.replaces_calls:
            return ToolForms(system=self._own_forms.system)
        return self._own_forms

    @cached_property
    def parser(self) -> ReplyParser:
        if self._own_parser:
            return self._own_parser
        tail = after_mark(self._own.probe([message("user", "question"), message("assistant", MARK)]))
        return FallbackParser(self.reasoning.has_tags, tail.rpartition(self.endings.text.token)[0])

    @cached_property
    def replaces_calls(self) -> bool:
        """Whether the template has a syntax for calls that must give way to the fallback format."""
        if self._own_forms.calls:
            return self._own_parser is None
        listing = self._own.probe([message("user", MARK)], SAMPLE_TOOLS, generation_prompt=True)
        return self._own_forms.listing and "<tool_call>" not in listing

    @cached_property
    def _own_forms(self) -> ToolForms:
        return ToolForms.of(self._own)

    @cached_property
    def _own_parser(self) -> ReplyParser | None:
        return find_parser(self._own, self._source, self._own_forms) if self._own_forms.calls else None

    @cached_property
    def reasoning(self) -> ReasoningForm:
        return ReasoningForm.of(self._own, self.tool_forms.messages([Turn("assistant", "", (SAMPLE_CALL,))])[0])

    @cached_property
    def endings(self) -> Endings:
        return Endings.of(self.template, self.messages)

    def opening(self, arguments: Mapping[str, Any]) -> str:
        """The text with which the generation prompt opens the completion after a user turn."""
        if self._prefix is not None:
            return self._prefix
        if (key := repr(arguments)) not in self._openings:
            if len(self._openings) == _MOST_OPENINGS:
                self._openings.clear()
            self._openings[key] = find_opening(self._own, arguments)
        return self._openings[key]

    def messages(self, turns: Sequence[Turn]) -> list[Message]:
        """The turns in the form that the template wants."""
        placed = self.tool_forms.messages([self.reasoning.placed(turn) for turn in turns])
        return [self.reasoning.keyed(each) for each in placed]

    def _with_tools(self, source: str) -> str:
        if not self.tools_as_text:
            return source
        shown = self.tool_forms
        if shown.listing and shown.calls and shown.replies:
            return source
        return with_tools_as_text(
            source, listing=not shown.listing, calls=not shown.calls, replies=not shown.replies, system=shown.system
        )


class ChatFormats:
    """The formats of a tokenizer's template as it is now. A tokenizer may hold several templates, by name."""

    def __init__(
        self, tokenizer: Any, response_prefix: str | None, *, parses_calls: bool = False, source: Any = None
    ) -> None:
        self.source = source or tokenizer.chat_template
        named = self.source if isinstance(self.source, dict) else {"default": self.source}
        self._formats = {
            (name, as_text): ChatFormat(
                tokenizer, source, response_prefix, tools_as_text=as_text, parses_calls=parses_calls
            )
            for name, source in named.items()
            for as_text in (False, True)
            if source
        }

    def for_row(self, turns: Sequence[Turn], has_tools: bool) -> ChatFormat:
        name = "tool_use" if has_tools and ("tool_use", False) in self._formats else "default"
        if (name, False) not in self._formats:
            raise ConfigError(
                "The model has no chat template, and these rows are conversations. Give one with --chat_template, or "
                "pass --use_chat_template false to join prompt and completion as plain text."
            )
        return self._formats[name, self._formats[name, False].tool_forms.lacks(turns, has_tools)]

    def source_to_save(self, *, tools_as_text: bool) -> str | dict[str, str] | None:
        """What `tokenizer.chat_template` must be to render the prompts that were trained."""
        sources = {
            name: each.template.source if name in ("default", "tool_use") else self.source[name]
            for (name, as_text), each in self._formats.items()
            if as_text == tools_as_text
        }
        return sources if isinstance(self.source, dict) else sources.get("default")
