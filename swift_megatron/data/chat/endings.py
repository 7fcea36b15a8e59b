"""The tokens that end a completion under a template."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from swift_megatron.data.chat.reasoning import THINK_TAG, THINKING
from swift_megatron.data.chat.template import MARK, Message, Template, after_mark, between_marks, token_pattern
from swift_megatron.data.chat.tool_forms import SAMPLE_CALL, SAMPLE_TOOLS
from swift_megatron.data.formats.turns import ToolCall, Turn
from swift_megatron.errors import ModelError

_QUESTION, _MARKED_QUESTION = Turn("user", "question"), Turn("user", MARK)
_MARKED_TURN, _CALLING = Turn("assistant", MARK), Turn("assistant", "", (SAMPLE_CALL,))


@dataclass(frozen=True)
class Ending:
    """How one kind of completion ends.

    Attributes:
        token: Ends the completion when it is the last turn.
        earlier: Ends it when more turns follow; empty if nothing does.
        added: If the template does not write `token`, the text up to it, which takes the place of `replaced`.
    """

    token: str
    earlier: str
    added: str = ""
    replaced: str = ""

    def close(self, completion: str) -> str:
        """A last turn's render, ending at the token."""
        if not self.added and (position := completion.rfind(self.token)) >= 0:
            return completion[: position + len(self.token)]
        if completion.rstrip().endswith(self.token):
            return completion.rstrip()
        return completion.removesuffix(self.replaced) + (self.added or self.token)


@dataclass(frozen=True)
class Endings:
    """Attributes:
    stops: The tokens that may stop generation: they end a completion and never occur inside one.
    structure: Every added token that the template writes round a turn.
    """

    text: Ending
    call: Ending
    stops: frozenset[str]
    structure: frozenset[str]

    def of_turn(self, turn: Turn) -> Ending:
        return self.call if turn.calls else self.text

    @classmethod
    def of(cls, template: Template, messages: Callable[[Sequence[Turn]], list[Message]]) -> "Endings":
        def probe(*turns: Turn, generation_prompt: bool = False) -> str:
            tools = SAMPLE_TOOLS if any(turn.calls for turn in turns) else ()
            return template.probe(messages(turns), tools, THINKING, generation_prompt=generation_prompt)

        eos = template.tokenizer.eos_token
        tokens = token_pattern([token for token in template.tokenizer.get_added_vocab() if not THINK_TAG.match(token)])
        header = after_mark(probe(_MARKED_QUESTION, generation_prompt=True))
        usual = [eos, *tokens.findall(header)[:1]]
        tail = after_mark(probe(_QUESTION, _MARKED_TURN))
        gap = between_marks(probe(_QUESTION, _MARKED_TURN, _MARKED_QUESTION, generation_prompt=True))

        # Between the parts of one completion come tokens that cannot be stops, such as gpt-oss's <|end|>.
        reasoned = _MARKED_TURN.with_reasoning(MARK, MARK)
        twice = Turn("assistant", "", (SAMPLE_CALL, ToolCall("CalledTool", {"key": MARK})))
        inner = {token for turn in (reasoned, twice) for token in tokens.findall(between_marks(probe(_QUESTION, turn)))}
        text = _text_ending(tail, gap, tokens, inner, usual, eos)
        call_tail = after_mark(probe(_QUESTION, _CALLING))
        call_gap = between_marks(probe(_QUESTION, _CALLING, Turn("tool", MARK), generation_prompt=True))
        call = _call_ending(call_tail, call_gap, tokens, inner, text)
        stops = {text.token, call.token} | ({text.earlier, call.earlier} - inner - {""})
        return cls(text, call, frozenset(stops), frozenset(tokens.findall(header + tail + gap)))


def _text_ending(
    tail: str, gap: str, tokens: re.Pattern[str], inner: set[str], usual: list[str], eos: str | None
) -> Ending:
    """`tail` follows a last assistant turn, and `gap` lies between an earlier one and the next question."""

    def choose(text: str, preferred: list[str]) -> str:
        # A token that closes only the text, such as Command R7B's <|END_RESPONSE|>, may come before the turn's end.
        found = tokens.findall(text)
        return next((token for token in found if token in preferred), found[0] if found else "")

    last = [token for token in tokens.findall(tail) if token not in inner]
    if token := choose("".join(last) or tail, usual):
        return Ending(token, token if token in gap else choose(gap, usual))
    if token := choose(gap, usual):  # As in GLM, the next turn's header is what ends a completion.
        return Ending(token, token, gap[: gap.index(token) + len(token)], tail)
    if not eos:
        raise ModelError("Neither the chat template nor the tokenizer has a token to end a turn. Set an eos_token.")
    return Ending(eos, "", eos, tail[len(tail.rstrip()) :])


def _call_ending(tail: str, gap: str, tokens: re.Pattern[str], inner: set[str], text: Ending) -> Ending:
    """`tail` follows the arguments of a last call, and `gap` lies between those of an earlier one and its reply."""
    found = tokens.findall(tail)
    if text.added:
        following = tokens.search(gap, len(tail)) if gap.startswith(tail) else None
        if following and following[0] not in inner:
            return Ending(following[0], following[0], gap[len(tail) : following.end()])
        return Ending(text.token, "", text.added, text.replaced)
    token = text.token
    if token not in found and found and found[-1] not in inner and tail.rstrip().endswith(found[-1]):
        token = found[-1]
    earlier = next((each for each in (token, text.earlier) if each and each in gap), "")
    return Ending(token, earlier, "" if token in found else token)
