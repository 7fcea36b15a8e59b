"""What an episode has sampled so far, and the next prompt's ids with as many of those ids in them as is right."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from swift_megatron.data.chat.control_tokens import ControlTokens
from swift_megatron.data.chat.prompters import Prompter
from swift_megatron.data.chat.sampled_turns import Context, Key, SampledTurn, end_in, key_of, stand_in
from swift_megatron.data.formats.turns import BadRow, Turn
from swift_megatron.types import Tokens


class History:
    """`given` are the turns of the dataset, whose control tokens count. `first_ids` start every prompt.

    `encode` is that of `controls`, but knows the marks of images.
    """

    def __init__(
        self,
        controls: ControlTokens,
        given: Sequence[Turn],
        first_ids: Sequence[int],
        encode: Callable[[str, Tokens], Tokens],
    ) -> None:
        self._encode_text = encode
        self._controls, self._given, self._first_ids = controls, given, np.array(first_ids, np.int32)
        self._sampled: list[SampledTurn] = []
        # Several turns may read the same, in one branch or in several. The latest comes first.
        self._by_key: dict[Key, list[SampledTurn]] = {}
        # None for a turn that stood there before the model wrote the same, such as an example in the prompt.
        self._numbers: dict[tuple[int, Key], int | None] = {}

    def add(self, turn: SampledTurn, forms: Sequence[Turn]) -> None:
        self._sampled.append(turn)
        for key in set(map(key_of, forms)):
            self._by_key.setdefault(key, []).insert(0, turn)

    def has_sampled(self, turns: Sequence[Turn]) -> bool:
        return bool(self._numbered(turns))

    def context(self, turns: Sequence[Turn], prompter: Prompter, call: str | None) -> Context:
        if turns[-1].role != "assistant":
            context = self._next_turn(turns, prompter)
            if call is None:
                return context
            prefill = prompter.call_opening(list(map(self._bare, turns))) + self._controls.escape(call)
            tokens = np.concatenate([context.tokens, self._controls.encode(prefill, context.tokens)])
            return replace(context, text=context.text + prefill, tokens=tokens, prefill=prefill)
        if len(turns) == 1:
            raise BadRow("the only message is the assistant's")
        return self._rest_of_turn(turns, self._next_turn(turns[:-1], prompter))

    def _next_turn(self, turns: Sequence[Turn], prompter: Prompter) -> Context:
        numbers = self._numbered(turns)
        outlined = [
            stand_in(turn, numbers[index], prompter, self._controls) if index in numbers else self._escaped(turn)
            for index, turn in enumerate(turns)
        ]
        outline, opening = prompter.prompt(outlined)
        index, kept = self._last_kept(turns, outlined, numbers, outline)
        text = outline
        if rewritten := [each for each in numbers if each > index]:
            text, opening = self._with_own_text(turns, outlined, rewritten, prompter)
        start, tokens = 0, self._first_ids
        if kept and (end := end_in(text, outlined[index], numbers[index], prompter, ended=kept.ended)) is not None:
            start, tokens = end, kept.sequence
        text += opening
        return Context(prompter, len(turns), outline, text, self._encode(text, start, tokens), opening)

    def _numbered(self, turns: Sequence[Turn]) -> dict[int, int]:
        """For the index of each sampled turn, the number in its stand-in's marks."""
        numbers = {}
        for index, key in ((index, key_of(turn)) for index, turn in enumerate(turns) if turn.role == "assistant"):
            number = self._numbers.setdefault((index, key), len(self._numbers) if key in self._by_key else None)
            if number is not None:
                numbers[index] = number
        return numbers

    def _last_kept(
        self, turns: Sequence[Turn], outlined: Sequence[Turn], numbers: dict[int, int], outline: str
    ) -> tuple[int, SampledTurn | None]:
        """The last sampled turn that the outline goes on from, and its index."""
        last_question = max((index for index, turn in enumerate(turns) if turn.role in ("user", "system")), default=-1)
        for index, number in reversed(numbers.items()):
            for origin in (each for each in self._origins(turns[index]) if each.context.index == index):
                if origin.shown_whole(outlined[index], number, outline, in_tool_loop=index > last_question):
                    return index, origin
        return -1, None

    def _with_own_text(
        self, turns: Sequence[Turn], outlined: Sequence[Turn], rewritten: Sequence[int], prompter: Prompter
    ) -> tuple[str, str]:
        """The prompt with the real turns in the place of these stand-ins."""

        def prompt(shown: Callable[[Turn], Turn]) -> tuple[str, str]:
            return prompter.prompt([shown(turns[i]) if i in rewritten else each for i, each in enumerate(outlined)])

        try:
            return prompt(self._escaped)
        except BadRow:
            # The model wrote what its template forbids, such as a channel's tokens inside an answer.
            return prompt(self._bare)

    def _rest_of_turn(self, turns: Sequence[Turn], context: Context) -> Context:
        last, escaped = turns[-1], self._escaped(turns[-1])
        here = [each for each in self._sampled if each.context.outline == context.outline]
        for origin in self._origins(last):
            # White space that was added to the turn's text is part of what is continued.
            if origin in here and (last.content == origin.text or last.content.strip() != origin.text.strip()):
                prefill = origin.escaped.removeprefix(context.opening)
                return replace(context, text=context.text + prefill, tokens=origin.sequence, prefill=prefill)
        if last.calls:
            raise BadRow("the last message calls tools, and no reply follows it")
        prefill = escaped.content.removeprefix(context.opening)
        # What starts as the model did goes on from the prompt as it is. Other text is written as the template would.
        starts = {each.escaped.removeprefix(context.opening).lstrip()[:1] for each in here}
        if last.reasoning or last in self._given or prefill.lstrip()[:1] not in starts:
            prefill = context.prompter.prefill([*map(self._bare, turns[:-1]), escaped]) if last.content else ""
        text = context.text + prefill
        if last in self._given and not self.has_sampled(turns[:-1]):
            tokens = self._encode(text, 0, self._first_ids)  # As one text, like the same row in a run of one turn.
        else:
            tokens = self._encode(text, len(context.text), context.tokens)
        return replace(context, text=text, tokens=tokens, prefill=prefill)

    def _encode(self, text: str, start: int, tokens: Tokens) -> Tokens:
        """`tokens` stand for the text up to `start`. An earlier prompt and part of its turn may reach further."""
        for turn in [each for each in self._sampled if len(each.context.text) >= start][::-1]:
            if text.startswith(known := turn.context.text):
                count, length = turn.shared_with(text[len(known) :], self._controls)
                if len(known) + length > start:
                    start, tokens = len(known) + length, np.concatenate([turn.context.tokens, turn.tokens[:count]])
        return np.concatenate([tokens, self._encode_text(text[start:], tokens if start else tokens[:0])])

    def _origins(self, turn: Turn) -> list[SampledTurn]:
        return self._by_key.get(key_of(turn), []) if turn.role == "assistant" else []

    def _bare(self, turn: Turn) -> Turn:
        """In a form that no template refuses for what the model wrote."""
        return _mapped(self._controls.escape, turn.with_reasoning("", turn.content))

    def _escaped(self, turn: Turn) -> Turn:
        """Control tokens count where the dataset or the model wrote them, also in a text that was cut or added to."""
        controls = self._controls
        if turn in self._given:
            return _mapped(lambda text: controls.escape(text, len(text)), turn)
        if origins := self._origins(turn):
            allowed = set(controls.pattern.findall(origins[0].escaped))
            return _mapped(lambda text: controls.escape(text, len(text), allowed), turn)
        escaped = _mapped(controls.escape, turn)
        if escaped.content == turn.content:
            return escaped
        sources = [(each.content, each.content) for each in self._given if each.role == turn.role]
        sources += [(each.text, each.escaped) for each in self._sampled if turn.role == "assistant"]
        shared = ((len(os.path.commonprefix([text, turn.content])), source) for text, source in sources)
        trusted, source = max(shared, default=(0, ""))
        return replace(escaped, content=controls.escape(turn.content, trusted, set(controls.pattern.findall(source))))


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {map_strings(change, key): map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _mapped(change: Callable[[str], str], turn: Turn) -> Turn:
    """The turn with every string changed."""
    strings = partial(map_strings, change)
    calls = tuple(
        replace(
            call,
            name=change(call.name),
            id=strings(call.id),
            arguments=strings(call.arguments),
            arguments_json=strings(call.arguments_json),
        )
        for call in turn.calls
    )
    extras = tuple((key, change(value)) for key, value in turn.extras)
    return replace(turn, content=change(turn.content), calls=calls, extras=extras)
