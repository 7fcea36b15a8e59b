"""Plays one episode with the user's own plugin and a script in the model's place. Every wait has an end."""

import dataclasses
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from swift_megatron.check.script import Asked, Script
from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.envs.event_loop import EventLoop
from swift_megatron.envs.faults import describe
from swift_megatron.envs.limits import Limits
from swift_megatron.envs.players import create_player
from swift_megatron.envs.runner import Assignment, EpisodeRunner, Played
from swift_megatron.errors import RunError
from swift_megatron.rewards.scorer import RewardScorer
from swift_megatron.rewards.watchdog import BrokenOff
from swift_megatron.types import CompletionOutput, Sample

T = TypeVar("T")
# An environment that the script never satisfies gets this many turns.
MOST_TURNS = 4
# A whole episode may take as long as this many calls.
_CALLS = 4
# Beyond the limits of the calls, for their unwinding. After that the event loop itself is taken to hang.
_GRACE_SECONDS = 2.0


@dataclass
class Rehearsal:
    """Attributes:
    asked: What each sampled turn's prompt was made from.
    most_turns: The script's own limit, if it is below `--max_turns`.
    problems: What went wrong around the episode.
    """

    played: Played | None = None
    asked: list[Asked] = field(default_factory=list)
    rewards: list[tuple[str, float | None]] = field(default_factory=list)
    most_turns: int | None = None
    problems: list[str] = field(default_factory=list)


class Stage:
    """The constructor refuses a bad plugin, or a row that it cannot play, as training does."""

    def __init__(self, config: TrainConfig, tokenizer: Any, limits: Limits, rows: Sequence[Sample]) -> None:
        self._config, self._tokenizer, self._limits = config, tokenizer, limits
        self._dialogues = Dialogues(config, tokenizer, limits.max_length)
        self._player = create_player(config, self._dialogues)
        for row in rows:
            self._player.check_row(row)

    def rehearse(self, sample: Sample, turns: Sequence[str], seconds: float) -> Rehearsal:
        """`seconds` limits each call of the user's code, unless a flag's limit is lower."""
        given, most_turns = self._limits, max(MOST_TURNS, len(turns) + 1)
        limits = dataclasses.replace(
            given,
            max_turns=_lower(given.max_turns, most_turns),
            tool_timeout=_lower(given.tool_timeout, seconds),
            episode_timeout=_lower(given.episode_timeout, _CALLS * seconds),
        )
        script = Script(self._dialogues, turns)
        runner = EpisodeRunner(self._player, cast(Dialogues, script), limits)
        rehearsal = Rehearsal(most_turns=None if limits.max_turns == given.max_turns else most_turns)
        loop = EventLoop()

        def wait(what: str, work: Coroutine[Any, Any, T], limit: float) -> T | None:
            future = loop.start(work)
            try:
                return future.result(limit)
            except Exception as error:
                hung = f"it did not end within {limit:g} s. An async function that blocks holds up every episode."
                rehearsal.problems.append(f"{what}: {describe(error) if future.done() else hung}")
                future.cancel()
                return None

        async def play() -> list[Played]:
            await self._player.open()
            return await runner.play([Assignment(sample, 0, 0, self._config.seed)], script)

        async def close(played: list[Played]) -> list[Exception]:
            await runner.abandon()
            return await runner.close(played)

        played: list[Played] = []
        try:
            played += wait("The episode failed", play(), (_CALLS + 2) * seconds + _GRACE_SECONDS) or []
            for each in played:
                rehearsal.played = each
                rehearsal.asked = [script.asked[turn.prompt.tokens.tobytes()] for turn in each.session.generations]
                self._reward(rehearsal, each, seconds)
        finally:
            errors = wait("Closing the environment failed", close(played), seconds + _GRACE_SECONDS)
            rehearsal.problems += [f"Closing the environment failed: {describe(error)}" for error in errors or ()]
            wait("Closing the plugin failed", self._player.close(), seconds + _GRACE_SECONDS)
        return rehearsal

    def _reward(self, rehearsal: Rehearsal, played: Played, seconds: float) -> None:
        outcome, trajectory, transcript = played.outcome, played.trajectory, played.transcript
        if outcome is None or trajectory is None or transcript is None:
            return
        output = CompletionOutput(trajectory.tokens, trajectory.logprobs, played.session.truncated)
        timeout = _lower(self._config.reward_timeout, seconds)
        scorer = RewardScorer(self._config.model_copy(update={"reward_timeout": timeout}), self._tokenizer)
        try:
            (values,) = scorer.score([played.session.sample], [output], step=0, total_steps=1, transcripts=[transcript])
            rehearsal.rewards += zip(scorer.names, values.tolist(), strict=True)
        except (RunError, BrokenOff) as error:
            rehearsal.problems.append(str(error))
        rehearsal.rewards += zip(self._player.reward_names, outcome.rewards, strict=True)


def _lower(flag: Any, own: float) -> Any:
    return own if flag is None else min(flag, own)
