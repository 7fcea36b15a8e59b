"""One conversation under one template: the generation prompt of each completion, and the text that must follow it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from swift_megatron.data.chat import reasoning
from swift_megatron.data.chat.formats import ChatFormat
from swift_megatron.data.chat.omissions import REASONING, count_in_turn, missing_parts
from swift_megatron.data.chat.template import MARK, Message, Template, Tools, after_mark, message
from swift_megatron.data.formats.turns import BadRow, Turn


class Conversation:
    """A `since` above 0 leaves out the turns between the first question and that one, to keep a render short."""

    def __init__(self, chat: ChatFormat, turns: Sequence[Turn], tools: Tools, arguments: Mapping[str, Any]) -> None:
        self.chat, self.turns, self.tools, self.arguments = chat, turns, tools, arguments
        self.messages = chat.messages(turns)
        self.head = next((index + 1 for index, turn in enumerate(turns) if turn.role == "user"), len(turns))

    def render(self, messages: Sequence[Message], *, generation_prompt: bool = False) -> str:
        return self.chat.template.render(messages, self.tools, self.arguments, generation_prompt=generation_prompt)

    def history(self, index: int, since: int = 0) -> list[Message]:
        if since <= self.head:
            return self.messages[:index]
        return self.messages[: self.head] + self.messages[since:index]

    def prompt(self, index: int, since: int = 0) -> str:
        """What generation is given when it is asked for turn `index`."""
        return self.render(self.history(index, since), generation_prompt=True)

    def opening(self, prompt: str) -> str:
        opening = self.chat.opening(self.arguments)
        return opening if prompt.endswith(opening) else ""

    def header(self, history: list[Message]) -> str:
        """What lies between the text of the last turn and the opening of the next completion."""
        prompt = self.render(_with_marked_end(history), generation_prompt=True)
        return after_mark(prompt).removesuffix(self.opening(prompt))

    def completion(self, index: int, prompt: str, notes: list[str], since: int = 0) -> str:
        """What generation must write after `prompt` to give turn `index`, up to its end token."""
        turn, history = self.turns[index], self.history(index, since)
        ending = self.chat.endings.of_turn(turn)
        if ending.added:
            notes.append(f"The chat template does not end the last turn, so {ending.token} is trained after it")
        completion = ending.close(self._generated(history, turn, self.messages[index], prompt, notes))
        for token in sorted(self.chat.endings.stops):
            if (count := completion.count(token)) and count > count_in_turn(token, turn) + (token == ending.token):
                notes.append(f"The chat template writes {token} inside a completion, where generation would stop")
        return completion

    def prefill(self, index: int, prompt: str) -> str:
        """The text between `prompt` and the point from which turn `index` is continued."""
        turn = self.turns[index]
        rest = turn.content[turn.prefill :]
        marked = replace(turn, content=f"{turn.content[: turn.prefill]}{MARK} {rest}")
        text = self._generated(self.history(index), marked, self._rewritten(self.messages[index], marked), prompt, [])
        before, found, after = text.partition(MARK)
        if not found:
            raise BadRow("the chat template leaves out the assistant turn that the prompt ends in")
        # As transformers does: a template that trims the end of a turn also trims a prefill.
        return before if after.startswith(" ") else before.rstrip()

    def _rewritten(self, written: Message, turn: Turn) -> Message:
        """The message with the text of `turn`. Its calls keep their ids."""
        return self.chat.messages([turn])[0] | {key: value for key, value in written.items() if key == "tool_calls"}

    def _generated(self, history: list[Message], turn: Turn, written: Message, prompt: str, notes: list[str]) -> str:
        opening = self.opening(prompt)
        whole = self.render([*history, written])
        before = prompt.removesuffix(opening)
        text = whole[len(before) :] if whole.startswith(before) else self._alone(self.chat.template, history, written)
        if reasoning.has_reasoning(turn) and REASONING in missing_parts([turn], text):
            text = self._with_reasoning(history, turn, written) or text
        if written["content"] is None and reasoning.visible_text(turn).strip():
            text = reasoning.visible_text(turn) + text  # The template has no place for text beside a call.
        if turn.content.lstrip().startswith(reasoning.OPEN) and reasoning.CLOSE not in turn.content:
            text = reasoning.without_empty_block(text)
        if text.startswith(opening):
            return text[len(opening) :]
        text, closed = reasoning.behind_opening(opening, text)
        if closed:
            notes.append(
                "The generation prompt opens <think> and the completion has no reasoning, so </think> is trained "
                "before it; --response_prefix '' removes the opening"
            )
        elif opening.strip() and not reasoning.opens_reasoning(opening) and reasoning.has_reasoning(turn):
            notes.append(f"The completion's reasoning is trained after the prompt's opening {opening[:40]!r}")
        return text

    def _alone(self, template: Template, history: list[Message], written: Message) -> str:
        """The completion's own part of a render whose earlier text is not the prompt."""
        header = self.header(history)
        text = after_mark(template.render([*_with_marked_end(history), written], self.tools, self.arguments))
        if header or text:
            return text[reasoning.shared_header(header, text) :]
        # The template does not show the turn before the completion.
        prompt = self.render(history, generation_prompt=True)
        whole = template.render([*history, written], self.tools, self.arguments)
        return whole[len(os.path.commonprefix([prompt.removesuffix(self.opening(prompt)), whole])) :]

    def _with_reasoning(self, history: list[Message], turn: Turn, written: Message) -> str | None:
        """The completion under a template that strips reasoning from every turn, as it is meant for prompts only."""
        if not self.chat.reasoning.has_tags:
            return None
        if self.chat.trl_template and written["content"] is not None:
            text = self._alone(self.chat.trl_template, history, written)
            if REASONING not in missing_parts([turn], text):
                return text
        bare = self._rewritten(written, turn.with_reasoning("", reasoning.visible_text(turn).lstrip()))
        text = self._alone(self.chat.template, history, bare)
        return reasoning.reasoning_block(turn) + reasoning.without_empty_block(text)


def _with_marked_end(history: list[Message]) -> list[Message]:
    last = history[-1]
    return [*history[:-1], message("assistant", MARK) if last["role"] == "assistant" else last | {"content": MARK}]
