"""Plays episodes side by side on one event loop, and keeps each fault inside its episode."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.envs.faults import describe
from swift_megatron.envs.limits import Limits
from swift_megatron.envs.player import Outcome, Player
from swift_megatron.envs.session import Session, TurnSampler
from swift_megatron.envs.trajectory import Trajectory
from swift_megatron.types import Sample, Transcript


@dataclass(frozen=True)
class Assignment:
    """An episode to play.

    Attributes:
        episode, group: Number it and its prompt within the rollout.
        temperature: That at which its turns are sampled. None stands for `--temperature`.
    """

    sample: Sample
    episode: int
    group: int
    seed: int
    temperature: float | None = None


@dataclass(frozen=True)
class Played:
    """An episode that has ended. It has either a `failure` or all the rest. Its rewards are floats, NaN for None."""

    session: Session
    outcome: Outcome | None = None
    trajectory: Trajectory | None = None
    failure: str | None = None
    stats: dict[str, float] = field(default_factory=dict)
    transcript: Transcript | None = None


class _Unusable(Exception):
    """Why an episode that raised nothing is dropped."""


class EpisodeRunner:
    """Plays with one player.

    Attributes:
        keeps_environments: Whether an episode whose outcome has an `environment` stays open for the rewards.
        sessions: Those that are not closed yet. Any thread may copy it.
    """

    def __init__(
        self,
        player: Player,
        dialogues: Dialogues,
        limits: Limits,
        most_at_once: int | None = None,
        *,
        keeps_environments: bool = True,
    ) -> None:
        self.player, self.limits, self.keeps_environments = player, limits, keeps_environments
        self.sessions: set[Session] = set()
        self._dialogues, self._most_at_once = dialogues, most_at_once
        self._tasks: set[asyncio.Task[Played]] = set()

    async def play(self, assignments: Sequence[Assignment], sampler: TurnSampler) -> list[Played]:
        """The episodes, in order; `close` them after the rewards. If it raises, the sampler failed: call `abandon`."""
        slots = asyncio.Semaphore(self._most_at_once) if self._most_at_once else contextlib.nullcontext()

        async def in_turn(each: Assignment) -> Played:
            async with slots:
                played = await self._play(each, sampler)
                if not (self.keeps_environments and played.outcome and played.outcome.environment is not None):
                    await self._close(played.session)
                return played

        tasks = [asyncio.create_task(in_turn(each)) for each in assignments]
        self._tasks.update(tasks)
        for task in tasks:
            task.add_done_callback(self._tasks.discard)
        return await asyncio.gather(*tasks)

    async def close(self, played: Sequence[Played]) -> list[Exception]:
        """Returns what the environments raised as they closed, now or earlier."""
        errors = await asyncio.gather(*(self._close(each.session) for each in played))
        return [error for own in errors for error in own]

    async def abandon(self) -> None:
        """Break off every episode and close its environment."""
        tasks, self._tasks = self._tasks, set()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*map(self._close, self.sessions))

    async def _close(self, session: Session) -> list[Exception]:
        errors = await session.close()
        self.sessions.discard(session)
        return errors

    async def _play(self, each: Assignment, sampler: TurnSampler) -> Played:
        dialogue = self._dialogues.start(each.sample)
        session = Session(
            each.sample,
            dialogue,
            sampler,
            self.limits,
            episode=each.episode,
            group=each.group,
            seed=each.seed,
            temperature=each.temperature,
        )
        self.sessions.add(session)
        start, deadline = time.perf_counter(), asyncio.timeout(self.limits.episode_timeout)
        try:
            async with deadline:
                outcome = await self.player.play(session)
            played = self._judged(session, outcome, time.perf_counter() - start)
        except (Exception, asyncio.CancelledError) as error:
            # One that nobody asked for came from something that the player awaited.
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            played = Played(session, failure=self._cause(session, error, timed_out=deadline.expired()))
        finally:
            session.end()
        if session.sampler_failure:
            raise session.sampler_failure
        return played

    def _cause(self, session: Session, error: BaseException, *, timed_out: bool) -> str:
        if timed_out:
            return f"it did not end within --episode_timeout {self.limits.episode_timeout:g} seconds"
        if session.limit == "--max_length" and not session.generations:
            return (
                f"its first prompt, with any tool schemas, leaves no room within --max_length {self.limits.max_length}"
            )
        return str(error) if isinstance(error, _Unusable) else describe(error)

    def _judged(self, session: Session, outcome: Outcome, seconds: float) -> Played:
        if not (turns := session.generations):
            raise _Unusable("it ended without asking the model for a turn")
        rewards = [_number(*pair) for pair in zip(self.player.reward_names, outcome.rewards, strict=True)]
        trajectory = Trajectory.of(turns)
        images = session.dialogue.images
        transcript = Transcript(
            list(map(images.for_transcript, outcome.messages)) if images.known else outcome.messages,
            outcome.prompt_length,
            tuple(turn.output.tokens for turn in turns),
            outcome.infos,
            outcome.environment,
            trajectory.forked_turns,
            session.limit,
            tuple(turn.reply.parse_error for turn in turns if turn.reply.parse_error),
            images.added,
        )
        # What cannot go to the other ranks must fail here, where it costs one episode.
        transcript.portable()
        stats = {
            "num_turns": len(turns),
            "tool_calls": session.tool_calls,
            "tool_failures": session.tool_failures,
            "waited": seconds - session.sampling_seconds,
        }
        return Played(session, replace(outcome, rewards=rewards), trajectory, stats=stats, transcript=transcript)


def _number(name: str, reward: Any) -> float:
    if reward is None:
        return math.nan
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(reward, str | bytes) and not math.isinf(number := float(reward)):
            return number
    raise _Unusable(f"the reward {name} must be a finite number or None: it is {reward!r:.100}")
