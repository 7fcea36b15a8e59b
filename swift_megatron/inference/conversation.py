"""A chat's messages, and the prompt that they make within the model's context."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from swift_megatron.data.chat.dialogue import BadMessages, Dialogue, Dialogues, TurnPrompt
from swift_megatron.data.chat.episode_images import BadImage
from swift_megatron.data.chat.template import Message, message
from swift_megatron.data.formats.turns import BadRow
from swift_megatron.errors import DataError
from swift_megatron.types import CompletionOutput, Sample

IMAGE_TAG = "<image>"
# Earlier turns are forgotten before less than this share of the context would be left for a reply.
_REPLY_SHARE = 1 / 4


@dataclass(frozen=True)
class Question:
    """A user's message that waits for its reply.

    Attributes:
        turns: Those that the prompt holds, up to the message.
        room: The most tokens of the reply.
        forgotten: How many earlier exchanges had to go.
    """

    turns: list[Message]
    dialogue: Dialogue
    prompt: TurnPrompt
    room: int
    forgotten: int


class Conversation:
    """Each prompt is rendered from the messages' text, as by transformers and by a server."""

    def __init__(self, dialogues: Dialogues, system: str | None, context: int, max_new_tokens: int | None) -> None:
        self._dialogues, self.context, self._most = dialogues, context, max_new_tokens or context
        self.reset(system)

    def reset(self, system: str | None) -> None:
        self.system = system
        self._turns: list[Message] = []

    @property
    def messages(self) -> list[Message]:
        return self._with_system(self._turns)

    def ask(self, text: str, images: Sequence[Path] = ()) -> Question:
        """Changes nothing. Raises `DataError` if the message cannot be answered. Each image replaces an `IMAGE_TAG`."""
        turns = [*self._turns, message("user", _with_images(text, images) if images else text)]
        wanted = min(self._most, max(1, int(self.context * _REPLY_SHARE)))
        for start in range(0, len(turns), 2):
            dialogue, prompt = self._prompt(self._with_system(turns[start:]))
            if (room := self.context - len(prompt.tokens)) >= wanted:
                break
        if room < 1:
            raise DataError(
                f"The message makes a prompt of {len(prompt.tokens):,} tokens, and the context holds "
                f"{self.context:,} with the reply. Shorten the message."
            )
        return Question(turns[start:], dialogue, prompt, min(room, self._most), start // 2)

    def answer(self, question: Question, output: CompletionOutput) -> str:
        """Add both messages, and return the reply's text. The template decides what later prompts show of reasoning."""
        reply = question.dialogue.reply(question.prompt, output, ())
        # No tool will answer a call, so it stays text.
        said = message("assistant", reply.text) if "tool_calls" in reply.message else reply.message
        self._turns = [*question.turns, said]
        return reply.text

    def _with_system(self, turns: list[Message]) -> list[Message]:
        return [message("system", self.system), *turns] if self.system else turns

    def _prompt(self, messages: list[Message]) -> tuple[Dialogue, TurnPrompt]:
        try:
            dialogue = self._dialogues.start(Sample(0, np.zeros(0, np.int32), columns={"messages": messages}))
            return dialogue, dialogue.prompt(messages, (), {})
        except (BadImage, BadMessages, BadRow) as error:
            raise DataError(str(error)) from None


def _with_images(text: str, images: Sequence[Path]) -> list[dict[str, Any]]:
    first, *rest = text.split(IMAGE_TAG)
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
    for image, following in zip(images, rest, strict=True):
        parts += [{"type": "image", "image": image}, {"type": "text", "text": following}]
    return [part for part in parts if part.get("text") != ""]
