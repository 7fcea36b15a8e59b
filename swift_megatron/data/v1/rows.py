"""Rows, as format 1 divided them into a prompt and completions."""

import os
from typing import Any

from swift_megatron.data.formats.implicit_prompt import Split, split_dialogues
from swift_megatron.data.formats.rows import RowParser
from swift_megatron.data.formats.turns import BadRow, Turn, Turns
from swift_megatron.data.v1.turns import parse_nested, parse_turns


class RowParserV1(RowParser):
    parse_turns, parse_nested = staticmethod(parse_turns), staticmethod(parse_nested)

    def _refuse_media(self) -> None:
        if any(map(self.filled, ("images", "image", "videos", "audios"))):
            raise BadRow("the row has images, video or audio")

    def _has_rejected_images(self) -> bool:
        return False

    def _with_prefill(self, turns: Turns) -> Turns:
        return turns

    def _single(self, turns: Turns, *, in_prompt_column: bool, takes_text: bool = False) -> Split:
        return super()._single(turns, in_prompt_column=False, takes_text=takes_text)

    def _follows(self, prompt: Turns, column: Turns) -> bool:
        return column[0].role == "assistant"

    def _split_strings(self, chosen: str, rejected: str) -> Split:
        if chosen == rejected:
            raise BadRow("the chosen and rejected completions are the same")
        shared = os.path.commonprefix([chosen, rejected]).removesuffix(" ")
        completions = tuple((Turn("assistant", text[len(shared) :]),) for text in (chosen, rejected))
        return (Turn("user", shared),) if shared else (), completions

    def _split_dialogues(self, prompt: Turns, *sides: Turns) -> Split:
        chosen, rejected = (side if side[0].role in ("system", "user") else prompt + side for side in sides)
        if chosen[: len(rejected)] == rejected[: len(chosen)]:
            raise BadRow("one dialogue is the start of the other")
        return split_dialogues(chosen, rejected)

    def _with_decoded_schema(self, tool: dict[str, Any]) -> dict[str, Any]:
        return tool
