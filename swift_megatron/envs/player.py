"""The interface behind which each style of plugin plays an episode."""

# ruff: noqa: B027 (a player needs only `play`)
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from swift_megatron.envs.session import Session
from swift_megatron.types import Sample


@dataclass(frozen=True)
class Outcome:
    """How an episode ended.

    Attributes:
        messages: The whole conversation, the prompt included, as rewards and logs see it.
        prompt_length: How many of `messages` came before the first sampled turn.
        rewards: One for each of the player's `reward_names`; None where it gave none.
        infos: ms-swift's `rollout_infos`.
        environment: The instance that TRL's rewards receive in `environments`.
    """

    messages: list[dict[str, Any]]
    prompt_length: int
    rewards: Sequence[float | None] = ()
    infos: Mapping[str, Any] = field(default_factory=dict)
    environment: Any = None


class Player(ABC):
    """Built from the flags on every rank before weights load, which is when it refuses a bad plugin.

    Only a replica's leader opens it. `open`, `play` and `close` run on the one event loop that all episodes share, so
    they call users' code through `Session.call`.

    Attributes:
        reward_names: The rewards that it gives itself, beside `--reward_funcs` and `--reward_model`.
    """

    reward_names: Sequence[str] = ()

    def check_row(self, sample: Sample) -> None:
        """Refuse, before weights load, a row that it cannot play. The message names its place."""

    async def open(self) -> None:
        """Once, before the first episode."""

    @abstractmethod
    async def play(self, session: Session) -> Outcome:
        """One episode. `LimitReached` is for the player to catch; any other exception drops the episode."""

    async def close(self) -> None:
        """Once, when the run ends."""
