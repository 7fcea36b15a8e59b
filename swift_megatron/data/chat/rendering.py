"""Turns a conversation into the texts that are trained, and says what was chosen for them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from swift_megatron.data.chat import reasoning
from swift_megatron.data.chat.conversation import Conversation
from swift_megatron.data.chat.earlier_turns import EarlierTurns, Spans
from swift_megatron.data.chat.omissions import REASONING, missing_parts
from swift_megatron.data.chat.template import Tools
from swift_megatron.data.formats.tools import tools_as_text
from swift_megatron.data.formats.turns import BadRow, Turn

_REWRITES = "The chat template rewrites earlier turns"


@dataclass(frozen=True)
class Rendered:
    """A text to tokenise.

    Attributes:
        spans: For a completion's index among the turns, its characters from its start to after its end token.
        end_tokens: Those in which the completions end.
        opening: Of a bare prompt, the text at its end that belongs to the completion.
    """

    text: str
    spans: Spans = field(default_factory=dict)
    end_tokens: frozenset[str] = frozenset()
    opening: str = ""


def render_prompt(conversation: Conversation, notes: list[str]) -> Rendered:
    turns = conversation.turns
    index = len(turns) - bool(turns[-1].prefill)
    prompt = conversation.prompt(index)
    prefill = conversation.prefill(index, prompt) if index < len(turns) else ""
    _note_prompt(conversation, index, prompt, notes)
    opening = conversation.opening(prompt) + prefill
    return Rendered(
        prompt + prefill, end_tokens=conversation.chat.endings.stops, opening=opening if opening.strip() else ""
    )


def render_completions(
    conversation: Conversation, wanted: Sequence[int], notes: list[str], *, split: bool | None
) -> Iterator[Rendered]:
    """Texts that together hold each wanted turn once, the last turn's first. `split` is `--split_answers`."""
    wanted = list(wanted)
    first = True
    while wanted:
        index = wanted[-1]
        current = thinking_if_needed(conversation, [conversation.turns[index]], notes)
        try:
            prompt = current.prompt(index)
            completion = current.completion(index, prompt, notes)
        except BadRow as error:
            if first:
                raise
            notes.append(f"An earlier assistant turn is not trained, as {error.reason} up to there")
            wanted.pop()
            continue
        if not first:
            notes.append(
                f"{_REWRITES}, so completions that one text cannot serve are trained as branches of a prefix tree"
            )
        first = False
        text, turn = prompt + completion, current.turns[index]
        _note_prompt(current, index, prompt, notes)
        notes += _left_out(missing_parts([turn], current.opening(prompt) + completion), "of a completion")
        spans = {}
        if len(wanted) > 1:
            spans = _earlier_spans(current, wanted, text, len(prompt), notes, split)
        prefill = os.path.commonprefix([current.prefill(index, prompt), completion]) if turn.prefill else ""
        spans[index] = (len(prompt) + len(prefill), len(text))
        for earlier in (each for each in spans if each != index and current.turns[each].prefill):
            start, end = spans[earlier]
            earlier_turn = current.turns[earlier]
            shown = earlier_turn.content[: earlier_turn.prefill].rpartition(reasoning.CLOSE)[2].strip()
            spans[earlier] = (max(start, text.find(shown, start, end) + len(shown)), end)
        stops = current.chat.endings.stops
        ends = frozenset(token for token in stops if any(text.endswith(token, *span) for span in spans.values()))
        yield Rendered(text, dict(sorted(spans.items())), ends)
        del wanted[0 if split is False else -len(spans) :]


def with_trailing_newline(rendered: Rendered, conversation: Conversation) -> Rendered:
    """If the text ends the chat, its last completion gains the white space with which the template ends a chat."""
    last = len(conversation.turns) - 1
    if last not in rendered.spans or rendered.text[-1:].isspace():
        return rendered
    whole = conversation.render(conversation.messages)
    text = rendered.text + whole[len(whole.rstrip()) :]
    return replace(rendered, text=text, spans=rendered.spans | {last: (rendered.spans[last][0], len(text))})


def render_conversation(conversation: Conversation, notes: list[str]) -> str:
    """The template's own render of every turn, which is what a reward model is given when it is used."""
    text = conversation.render(conversation.messages)
    notes += _left_out(missing_parts(conversation.turns, text), "of the conversation")
    return text


def render_whole(conversation: Conversation, wanted: Sequence[int], notes: list[str]) -> Rendered:
    text = render_conversation(conversation, notes)
    spans = EarlierTurns(conversation).as_shown(wanted, text, len(conversation.turns))
    return Rendered(text, spans or {wanted[-1]: (len(text) - 1, len(text))})


def render_plain(turns: Sequence[Turn], tools: Tools, eos_token: str, prefix: str) -> Rendered:
    """No template: the turns are joined, and each completion ends with the end-of-text token."""
    text, spans = "", {}
    completions = (index for index, turn in enumerate(turns) if turn.role == "assistant")
    for turn in tools_as_text(turns, tools, calls=True, replies=True, system=True):
        if turn.role != "assistant":
            text += turn.content + ("\n\n" if turn.role == "system" else "")
            continue
        opening = prefix if text else ""
        content = turn.content if turn.content.startswith(opening) else opening + turn.content
        start = len(text) + max(len(opening), len(content) - len(turn.content) + turn.prefill)
        text += content + ("" if content.endswith(eos_token) else eos_token)
        spans[next(completions)] = (start, len(text))
    return Rendered(text, spans, frozenset([eos_token]))


def render_plain_prompt(turns: Sequence[Turn], tools: Tools, eos_token: str, prefix: str) -> Rendered:
    prefill = turns[-1].content if turns[-1].prefill else ""
    text = render_plain(turns[:-1] if prefill else turns, tools, eos_token, prefix).text
    opening = prefill if prefill.startswith(prefix) else prefix + prefill
    return Rendered(text + opening, end_tokens=frozenset([eos_token]), opening=opening)


def _earlier_spans(
    conversation: Conversation, wanted: list[int], text: str, start: int, notes: list[str], split: bool | None
) -> Spans:
    finder = EarlierTurns(conversation)
    spans = finder.as_generated(wanted, text, start, with_reasoning=bool(split))
    if split is False and (rest := wanted[: len(wanted) - 1 - len(spans)]):
        shown = finder.as_shown(rest, text, wanted[-1])
        notes.append(f"{_REWRITES}; they are trained as it shows them, not as generation would write them")
        if len(shown) < len(rest):
            notes.append("An earlier assistant turn is not trained, as the chat template does not show it")
        spans |= shown
    for index, (begin, end) in spans.items():
        turn = conversation.turns[index]
        if reasoning.has_reasoning(turn) and REASONING in missing_parts([turn], text[begin:end]):
            remedy = "; --split_answers true keeps it" * (split is None)
            notes.append(f"{_REWRITES}; they are trained without their reasoning{remedy}")
            break
    return spans


def thinking_if_needed(conversation: Conversation, completions: Sequence[Turn], notes: list[str]) -> Conversation:
    """Some templates close the reasoning unless they are told to think. Generating these turns would tell them."""
    chat, arguments = conversation.chat, conversation.arguments
    if arguments.keys() & reasoning.THINKING or not any(map(reasoning.has_reasoning, completions)):
        return conversation
    opening, thinking = chat.opening(arguments), {**arguments, **reasoning.THINKING}
    if not opening.strip() or reasoning.opens_reasoning(opening) or chat.opening(thinking) == opening:
        return conversation
    notes.append("The completion has reasoning, so it is trained behind the prompt of --enable_thinking true")
    return Conversation(chat, conversation.turns, conversation.tools, thinking)


def _note_prompt(conversation: Conversation, index: int, prompt: str, notes: list[str]) -> None:
    missing = missing_parts(conversation.turns[:index], prompt)
    names = (tool["function"].get("name") for tool in conversation.tools if isinstance(tool["function"], dict))
    missing += ["tool descriptions"] * any(str(name or "") not in prompt for name in names)
    notes += _left_out(missing, "of a prompt")


def _left_out(parts: Sequence[str], where: str) -> list[str]:
    return [f"The chat template leaves out or changes some {part} {where}" for part in parts]
