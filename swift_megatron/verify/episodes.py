"""Makes sure that a verification has episodes of several turns with forks, and compares the sampler on each turn."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from swift_megatron.data.chat.dialogue import Reply, TurnPrompt
from swift_megatron.envs.limits import LimitReached
from swift_megatron.envs.player import Outcome, Player
from swift_megatron.envs.session import Generation, Session
from swift_megatron.envs.trajectory import Trajectory
from swift_megatron.rollout.episodes import Group
from swift_megatron.types import Completion, CompletionOutput, Floats, Sample

_OBSERVATION_TOKENS, _TURN_TOKENS = 5, 12


class Prolonging(Player):
    """Lets the user's player finish, and then adds what the episode lacks: a second turn, and a turn behind a fork.

    A model may never call a tool. The added turns are sampled like any other, but their prompts are made of ids, so
    that no template or plugin can refuse them.
    """

    def __init__(self, player: Player) -> None:
        self._player, self.reward_names = player, player.reward_names

    def check_row(self, sample: Sample) -> None:
        self._player.check_row(sample)

    async def open(self) -> None:
        await self._player.open()

    async def play(self, session: Session) -> Outcome:
        outcome = await self._player.play(session)
        if not (turns := session.generations):
            return outcome
        first, last, limit = turns[0], turns[-1], session.limit
        session.limits = dataclasses.replace(session.limits, scope="per_round", max_turns=None)
        # Only --max_length still limits them.
        with contextlib.suppress(LimitReached):
            if len(turns) == 1:
                await _sample_behind(session, last, len(last.output.tokens))
            if not Trajectory.of(turns).forks:
                await _sample_behind(session, first, len(first.output.tokens) // 2)
        session.limit = limit
        return outcome

    async def close(self) -> None:
        await self._player.close()


async def _sample_behind(session: Session, turn: Generation, kept: int) -> None:
    """A turn behind the first `kept` tokens of `turn`, and an observation of ids drawn from its prompt's text."""
    text = turn.prompt.tokens[turn.prompt.tokens >= 0]
    observation = np.random.default_rng([session.seed, kept]).choice(text, _OBSERVATION_TOKENS)
    tokens = np.concatenate([turn.prompt.tokens, turn.output.tokens[:kept], observation])
    given = _GivenPrompt(TurnPrompt(tokens, images=turn.prompt.images), session.generations[-1].output.truncated)
    dialogue, session.dialogue = session.dialogue, given  # type: ignore[assignment]
    try:
        await session.generate([], max_tokens=_TURN_TOKENS)
    finally:
        session.dialogue = dialogue


class _GivenPrompt:
    """Renders and parses nothing. The episode stays as `truncated` as it was, for the overlong filter."""

    def __init__(self, prompt: TurnPrompt, truncated: bool) -> None:
        self._prompt, self._truncated = prompt, truncated

    def prompt(self, *_: Any, **__: Any) -> TurnPrompt:
        return self._prompt

    def cut(self, output: CompletionOutput, *_: Any) -> CompletionOutput:
        return dataclasses.replace(output, truncated=self._truncated)

    def reply(self, *_: Any) -> Reply:
        return Reply("", {"role": "assistant", "content": ""})


def turn_logprobs(completion: Completion) -> list[tuple[Floats, Floats]]:
    """The sampler's and the trainer's, on each unbroken run of scored tokens."""
    scored = np.flatnonzero(completion.weights)
    starts = (np.diff(scored, prepend=-2) > 1) | np.isin(scored, [fork.start for fork in completion.forks])
    turns = np.split(scored, np.flatnonzero(starts))[1:]
    return [(completion.token_values["sampled"][turn], completion.token_values["score"][turn]) for turn in turns]


def sampler_errors(episodes: Iterable[Sequence[tuple[Floats, Floats]]]) -> dict[str, float]:
    """For each turn's number, over all episodes. Log-probs near 0 have the rounding of their logits, so count as 1."""
    turns: dict[int, list[tuple[Floats, Floats]]] = {}
    for episode in episodes:
        for number, turn in enumerate(episode, 1):
            turns.setdefault(number, []).append(turn)
    errors = {}
    for number, own in turns.items():
        sampled, trained = (np.concatenate(side, dtype=np.float64) for side in zip(*own, strict=True))
        size = max(float(np.linalg.norm(trained)), len(trained) ** 0.5)
        errors[f"turn {number}"] = float(np.linalg.norm(sampled - trained)) / size
    return errors


def describe_episodes(rollouts: Sequence[Sequence[Group]]) -> str:
    episodes = [episode for groups in rollouts for group in groups for episode in group.episodes]
    turns = sum(len(each.transcript.turns) for each in episodes if each.transcript)
    forks, failures = sum(len(each.forks) for each in episodes), [each.failure for each in episodes if each.failure]
    text = f"{len(episodes) - len(failures):,} episodes were compared, with {turns:,} turns and {forks:,} forks."
    if not forks:
        text += " Raise --max_length to leave room for a fork."
    return text + (f" {len(failures):,} more were dropped, the first because: {failures[0]}" if failures else "")
