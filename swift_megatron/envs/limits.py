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
    """Those of the flags, and `max_length`, the most tokens that any turn's prompt may have."""

    max_length: int
    max_completion_length: int
    scope: Literal["per_round", "total"] = "per_round"
    max_turns: int | None = None
    tool_timeout: float | None = None
    episode_timeout: float | None = None
    max_observation_length: int = 20_000

    @classmethod
    def of(cls, config: TrainConfig, max_length: int) -> "Limits":
        return cls(
            max_length,
            config.max_completion_length,
            config.completion_length_limit_scope,
            config.max_turns,
            config.tool_timeout,
            config.episode_timeout,
            config.max_observation_length,
        )

    def room(self, *, turns: int, prompt: int, first_prompt: int, sampled: int) -> int:
        """How many tokens may follow a prompt of this length, after `turns` turns that sampled `sampled` tokens."""
        if self.max_turns is not None and turns >= self.max_turns:
            raise LimitReached("--max_turns")
        if prompt > self.max_length:
            raise LimitReached("--max_length")
        if self.scope == "per_round":
            return self.max_completion_length
        # Observations count, as in TRL. A history that is rewritten shorter does not give sampled tokens back.
        room = self.max_completion_length - max(prompt - first_prompt, sampled)
        if room <= 0:
            raise LimitReached("--max_completion_length")
        return room
