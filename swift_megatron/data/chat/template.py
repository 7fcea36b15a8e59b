"""Runs one Jinja chat template. What a template does is found by rendering samples, never by its name."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

from swift_megatron.data.chat.image_parts import TOKENS, has_marks, render_with_marks
from swift_megatron.data.formats.turns import BadRow

# Stands for a turn's text in a sample. No template trims, escapes or changes it.
MARK = "zq7f3a9c1qz"
# Llama 3.2 prints today's date, so a run resumed tomorrow would see other tokens. This is its template's own default.
_TODAY = date(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
Message = dict[str, Any]
Tools = Sequence[dict[str, Any]]


class Template:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer, self.source = tokenizer, source
        self._dated = _DATE_CALL.sub(lambda call: repr(_TODAY.strftime(call[2])), source)

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools = (),
        arguments: Mapping[str, Any] | None = None,
        *,
        generation_prompt: bool = False,
    ) -> str:
        if not any(map(has_marks, messages)):
            return self._render(messages, tools, arguments, generation_prompt)

        def render(shown: Sequence[Message], edited: Callable[[Any], Any]) -> str:
            return self._render(shown, edited(tools), edited(dict(arguments or {})), generation_prompt)

        return render_with_marks(messages, self.image_tokens, render)

    @cached_property
    def image_tokens(self) -> str:
        """What it writes for an image part, if it knows them."""
        text = {"type": "text", "text": MARK}
        written = between_marks(self.probe([message("user", [text, {"type": "image"}, text])])).strip()
        return written if TOKENS.fullmatch(written) else ""

    def _render(
        self, messages: Sequence[Message], tools: Tools, arguments: Mapping[str, Any] | None, generation_prompt: bool
    ) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self._dated,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **arguments or {},
            )
        except Exception as error:  # A template is a program: it raises whatever its expressions raise.
            raise BadRow("the chat template refuses the row", str(error)[:200]) from None

    def probe(self, *given: Any, generation_prompt: bool = False) -> str:
        """The render, or nothing if the template refuses."""
        try:
            return self.render(*given, generation_prompt=generation_prompt)
        except BadRow:
            return ""


def message(role: str, content: Any, **keys: Any) -> Message:
    return {"role": role, "content": content, **keys}


def after_mark(text: str) -> str:
    return text.partition(MARK)[2]


def between_marks(text: str) -> str:
    inner, second, _ = after_mark(text).partition(MARK)
    return inner if second else ""


def token_pattern(tokens: Sequence[str]) -> re.Pattern[str]:
    """Finds these tokens in a text, the longest first as a tokenizer does."""
    words = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, words)) or "(?!)")
