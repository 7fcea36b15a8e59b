"""What ends an episode, whichever style plays it."""

from dataclasses import dataclass
from typing import Literal

from swift_megatron.config import TrainConfig


class LimitReached(Exception):
    """A turn was asked for that a limit leaves no room for. The episode keeps the turns that it has."""

    def __init__(self, flag: str) -> None:
        super().__init__(f"the episode reached {flag}")
        self.flag = flag


@dataclass(frozen=True)
class Limits:
    """Those of the flags.

    Attributes:
        max_length: The most tokens that any turn's prompt may have.
        positions: The most that a prompt and its turn may have together.
    """

    max_length: int
    max_completion_length: int
    scope: Literal["per_round", "total"] = "per_round"
    max_turns: int | None = None
    tool_timeout: float | None = None
    episode_timeout: float | None = None
    max_observation_length: int = 20_000
    positions: int | None = None

    @classmethod
    def of(cls, config: TrainConfig, max_length: int, positions: int | None = None) -> "Limits":
        """An episode stays within the model's `positions` unless `--max_length` says how long it may grow."""
        return cls(
            max_length,
            config.max_completion_length,
            config.completion_length_limit_scope,
            config.max_turns,
            config.tool_timeout,
            config.episode_timeout,
            config.max_observation_length,
            None if config.max_length else positions,
        )

    def room(self, *, turns: int, prompt: int, first_prompt: int, sampled: int) -> int:
        """How many tokens may follow a prompt of this length, after `turns` turns that sampled `sampled` tokens."""
        if self.max_turns is not None and turns >= self.max_turns:
            raise LimitReached("--max_turns")
        left = self.positions - prompt if self.positions else self.max_completion_length
        if prompt > self.max_length or left <= 0:
            raise LimitReached("--max_length")
        # Observations count, as in TRL. A history that is rewritten shorter does not give sampled tokens back.
        spent = max(prompt - first_prompt, sampled) if self.scope == "total" else 0
        if spent >= self.max_completion_length:
            raise LimitReached("--max_completion_length")
        return min(self.max_completion_length - spent, left)

    def cut_by(self, length: int) -> str:
        """The flag that cut off a turn which used all its room, and ended at this length with its prompt."""
        return "--max_length" if length == self.positions else "--max_completion_length"

    def summary(self) -> str:
        turns = f"up to {self.max_turns}" if self.max_turns else "any number of"
        scope = "in all, observations included" if self.scope == "total" else "each"
        return (
            f"{turns} turns of {self.max_completion_length} tokens {scope}, behind prompts of up to {self.max_length}"
        )
