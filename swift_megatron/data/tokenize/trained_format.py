"""The chat template and the end tokens that a run trains, which its checkpoints save."""

from collections.abc import Iterable
from typing import Any

from swift_megatron.data.chat.formats import ChatFormats


class TrainedFormat:
    """It follows the rows as they are read, so that a streamed row can still add to it."""

    def __init__(self, formats: ChatFormats | None) -> None:
        self._formats = formats
        self._end_tokens: set[str] = set()
        self._tools_as_text = False
        self._tokenizer: Any = None

    def add(self, end_tokens: Iterable[str], tools_as_text: bool) -> None:
        if not self._end_tokens.issuperset(end_tokens) or tools_as_text > self._tools_as_text:
            self._end_tokens.update(end_tokens)
            self._tools_as_text |= tools_as_text
            self._update()

    def keep_in(self, tokenizer: Any) -> None:
        """From now on the tokenizer's `chat_template` and `trained_end_token_ids` say what is trained."""
        self._tokenizer = tokenizer
        tokenizer.untrained_chat_template = self._formats and self._formats.source
        self._update()

    def _update(self) -> None:
        if self._tokenizer is None:
            return
        if self._formats:
            self._tokenizer.chat_template = self._formats.source_to_save(tools_as_text=self._tools_as_text)
        self._tokenizer.trained_end_token_ids = sorted(self._tokenizer.convert_tokens_to_ids(list(self._end_tokens)))
