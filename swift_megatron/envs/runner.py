"""Plays episodes side by side on one event loop, and keeps each fault inside its episode."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.envs.limits import Limits
from swift_megatron.envs.player import Outcome, Player
from swift_megatron.envs.session import Session, TurnSampler
from swift_megatron.envs.trajectory import Trajectory
from swift_megatron.types import Sample


@dataclass(frozen=True)
class Assignment:
    """An episode to play. `episode` and `group` number it and its prompt within the rollout."""

    sample: Sample
    episode: int
    group: int
    seed: int


@dataclass(frozen=True)
class Played:
    """An episode that has ended. It has either a `failure`, or an `outcome` and a `trajectory`."""

    session: Session
    outcome: Outcome | None = None
    trajectory: Trajectory | None = None
    failure: str | None = None
    stats: dict[str, float] = field(default_factory=dict)


class EpisodeRunner:
    def __init__(self, player: Player, dialogues: Dialogues, limits: Limits, most_at_once: int | None = None) -> None:
        self.player, self._dialogues, self._limits, self._most_at_once = player, dialogues, limits, most_at_once

    async def play(self, assignments: Sequence[Assignment], sampler: TurnSampler) -> list[Played]:
        """The episodes, in order. Their environments stay open for the rewards, until `close`."""
        slots = asyncio.Semaphore(self._most_at_once) if self._most_at_once else contextlib.nullcontext()

        async def in_turn(each: Assignment) -> Played:
            async with slots:
                return await self._play(each, sampler)

        return await asyncio.gather(*map(in_turn, assignments))

    async def close(self, played: Sequence[Played]) -> list[Exception]:
        """Returns what the environments raised as they closed."""
        return [
            error for errors in await asyncio.gather(*(each.session.close() for each in played)) for error in errors
        ]

    async def _play(self, each: Assignment, sampler: TurnSampler) -> Played:
        dialogue = self._dialogues.start(each.sample)
        session = Session(
            each.sample, dialogue, sampler, self._limits, episode=each.episode, group=each.group, seed=each.seed
        )
        start = time.perf_counter()
        try:
            async with asyncio.timeout(self._limits.episode_timeout):
                outcome = await self.player.play(session)
        except Exception as error:
            return Played(session, failure=f"{type(error).__name__}: {error}")
        finally:
            sampler.release(each.episode)
        if not (turns := session.generations):
            return Played(session, failure="it ended without asking the model for a turn")
        stats = {
            "num_turns": len(turns),
            "tool_calls": session.tool_calls,
            "tool_failures": session.tool_failures,
            "waited": time.perf_counter() - start - session.sampling_seconds,
        }
        return Played(session, outcome, Trajectory.of(turns), stats=stats)
