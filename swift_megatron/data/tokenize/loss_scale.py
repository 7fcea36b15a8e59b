"""`--loss_scale`: which turns are trained, and how much each stretch of a completion weighs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from swift_megatron.data.formats.turns import Turn

_REACT_KEYWORD = "(?:Thought|Action|Action Input|Observation|Final Answer):"
# Each pattern's match, within a trained completion, has its weight multiplied by the factor.
_MODIFIERS = {
    "ignore_empty_think": [(re.compile(r"\A\s*(?:<think>)?\s*</think>\s*"), 0.0)],
    "hermes": [(re.compile(r"<tool_call>.+?</tool_call>", re.DOTALL), 2.0)],
    "react": [
        (re.compile(rf"(?:Action|Action Input):.*?(?={_REACT_KEYWORD}|\Z)|Observation:", re.DOTALL), 2.0),
        (re.compile(rf"(?<=Observation:).+?(?={_REACT_KEYWORD}|\Z)", re.DOTALL), 0.0),
    ],
    # It lengthens the last completion, and reweighs nothing.
    "trailing_newline": [],
}


@dataclass(frozen=True)
class LossScale:
    base: str
    modifiers: tuple[str, ...]

    @classmethod
    def parse(cls, flag: str) -> "LossScale":
        parts = flag.split("+")
        base = next((part for part in parts if part not in _MODIFIERS), "default")
        return cls(base, tuple(dict.fromkeys(part for part in parts if part in _MODIFIERS)))

    def weight(self, turn: Turn, *, in_prompt: bool, train_history: bool) -> float:
        """The weight of an assistant turn."""
        by_flag = not in_prompt or self.base == "all" or (self.base == "default" and train_history)
        return turn.weight if (by_flag if turn.loss is None else turn.loss) else 0.0

    def factors(self, completion: str) -> Iterator[tuple[int, int, float]]:
        """(start, end, factor) for the stretches of a rendered completion that the modifiers reweigh."""
        for name in self.modifiers:
            for pattern, factor in _MODIFIERS[name]:
                yield from ((*match.span(), factor) for match in pattern.finditer(completion))
