"""Finds the earlier assistant turns in the text of a later one, whose prompt shows them as the template sees fit."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from swift_megatron.data.chat.conversation import Conversation
from swift_megatron.data.chat.omissions import REASONING, count_in_turn, missing_parts
from swift_megatron.data.chat.reasoning import shared_header, visible_text
from swift_megatron.data.chat.template import MARK
from swift_megatron.data.formats.turns import BadRow

# A long conversation is rendered from an assistant turn at most twice this many before the one that is checked.
_WINDOW = 2
_NUMBERED_MARK = re.compile(rf"{MARK}(\d+);")
Spans = dict[int, tuple[int, int]]


class EarlierTurns:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._assistants = [index for index, turn in enumerate(conversation.turns) if turn.role == "assistant"]
        self._latest: tuple[tuple[int, int], str] | None = None

    def as_generated(self, wanted: Sequence[int], text: str, start: int, *, with_reasoning: bool) -> Spans:
        """The assistant turns that `text` shows as generation would write them, going back from the last of `wanted`.

        That one starts at `start`. Each of the others stands behind its own prompt, is whole, and ends in a token that
        stops generation; the search ends at the first that does not. Only `with_reasoning` must its reasoning be there.
        """
        spans = self._search(wanted, text, start, with_reasoning, exact=False)
        # A short render cannot see a change far back, but then the earliest turn's whole prompt differs.
        if spans and self._since(first := min(spans)) and self._prompt(first, 0) != text[: spans[first][0]]:
            return self._search(wanted, text, start, with_reasoning, exact=True)
        return spans

    def as_shown(self, wanted: Sequence[int], text: str, stop: int) -> Spans:
        """Where these turns lie, in any form, in the prompt for turn `stop`; past the end, in the whole render."""
        conversation, spans = self._conversation, {}
        marked = conversation.render(
            [
                each if each["role"] == "assistant" else each | {"content": f"{MARK}{index};"}
                for index, each in enumerate(conversation.messages[:stop])
            ],
            generation_prompt=stop < len(conversation.turns),
        )
        segments = _NUMBERED_MARK.split(marked)
        following = {int(index): segment for index, segment in zip(segments[1::2], segments[2::2], strict=True)}
        cursor, segment, start, chosen = 0, "", 0, set(wanted)
        for index, turn in enumerate(conversation.turns[:stop]):
            if turn.role != "assistant":
                segment = following.get(index, "")
                if turn.role == "user" and (position := text.find(turn.content.strip(), cursor)) >= 0:
                    cursor = position + len(turn.content.strip())
                continue
            if not segment:
                continue
            if conversation.turns[index - 1].role != "assistant":
                start = shared_header(self._header(index), segment)
            else:
                start = _after(segment, self._header(index), start)
            followed = index + 1 < stop and conversation.turns[index + 1].role == "assistant"
            end = self._shown_end(
                index, segment[: _after(segment, self._header(index + 1), start) if followed else None], start
            )
            # A little of the header keeps a short completion from matching inside other text.
            lead = segment[:start][-8:] if start > 16 else segment[:start][-1:]
            if end > start and (position := text.find(lead + segment[start:end], max(0, cursor - 8))) >= 0:
                cursor = position + len(lead) + end - start
                spans[index] = (position + len(lead), cursor)
        return {index: span for index, span in spans.items() if index in chosen}

    def _header(self, index: int) -> str:
        try:
            return self._conversation.header(self._conversation.history(index, self._since(index)))
        except BadRow:
            return ""

    def _search(self, wanted: Sequence[int], text: str, start: int, with_reasoning: bool, exact: bool) -> Spans:
        spans: Spans = {}
        for position in reversed(range(len(wanted) - 1)):
            index, limit = wanted[position], start
            found = self._start(index, wanted[position + 1], text, limit, 0 if exact else self._since(index))
            if found is None or (end := self._end(index, text, found, limit, with_reasoning)) is None:
                break
            start, spans[index] = found, (found, end)
        return spans

    def _since(self, index: int) -> int:
        block = bisect_left(self._assistants, index) // _WINDOW - 1
        return self._assistants[block * _WINDOW] if block > 0 else 0

    def _prompt(self, index: int, since: int) -> str:
        """Empty if the template refuses. The last one is kept, as the next check starts from it."""
        if self._latest is None or self._latest[0] != (index, since):
            try:
                self._latest = (index, since), self._conversation.prompt(index, since)
            except BadRow:
                return ""
        return self._latest[1]

    def _start(self, index: int, later: int, text: str, later_start: int, since: int) -> int | None:
        if since:
            longer, shorter = self._prompt(later, since), self._prompt(index, since)
            if shorter and longer.startswith(shorter) and text.endswith(longer[len(shorter) :], 0, later_start):
                return later_start - (len(longer) - len(shorter))
        prompt = self._prompt(index, 0)
        return len(prompt) if prompt and text.startswith(prompt) else None

    def _end(self, index: int, text: str, start: int, limit: int, with_reasoning: bool) -> int | None:
        conversation = self._conversation
        turn, endings = conversation.turns[index], conversation.chat.endings
        token = endings.of_turn(turn).earlier
        if token not in endings.stops:
            return None
        opening = conversation.opening(text[max(0, start - 1000) : start])
        # The turn's own text may hold the token too.
        end, typed = start, count_in_turn(token, turn)
        for _ in range(typed + 1):
            if (position := text.find(token, end, limit)) < 0:
                return None
            end = position + len(token)
        missing = set(missing_parts([turn], opening + text[start:position]))
        if typed and REASONING in missing:
            return None
        if not with_reasoning:
            missing.discard(REASONING)
        if missing:  # That is no reason for a sequence of its own if the template always leaves those parts out.
            prompt = self._prompt(index, self._since(index))
            missing -= set(
                missing_parts([turn], opening + conversation.completion(index, prompt, [], self._since(index)))
            )
        return None if missing else end

    def _shown_end(self, index: int, segment: str, start: int) -> int:
        turns = self._conversation.turns
        token = self._conversation.chat.endings.of_turn(turns[index]).earlier
        visible = visible_text(turns[index]).strip()
        after_text = position + len(visible) if (position := segment.find(visible, start)) >= 0 else start
        if token and (position := segment.rfind(token, after_text)) >= 0:
            return position + len(token)
        return len(segment.rstrip()) if turns[index].calls or index + 1 == len(turns) else after_text


def _after(text: str, part: str, start: int) -> int:
    """Where the next `part` ends, or else the text."""
    position = text.find(part, start) if part else -1
    return len(text) if position < 0 else position + len(part)
