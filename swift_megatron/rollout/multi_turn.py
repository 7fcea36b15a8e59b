"""The source that plays multi-turn episodes when it is asked, while the trainer waits."""

import asyncio
import dataclasses
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from functools import cached_property
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.data.stream import SampleStream
from swift_megatron.engine.pipeline import evaluating
from swift_megatron.envs.limits import Limits
from swift_megatron.envs.players import create_player
from swift_megatron.envs.runner import Assignment, EpisodeRunner, Played
from swift_megatron.parallel.stop_requests import AbandonedStep
from swift_megatron.rollout.engines.create import create_engine
from swift_megatron.rollout.engines.interface import InferenceEngine
from swift_megatron.rollout.episodes import Episode, Group
from swift_megatron.rollout.synchronous import SynchronousSource
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import CompletionOutput, Sample, Transcript
from swift_megatron.utils.background import in_background

T = TypeVar("T")


class MultiTurnSource(SynchronousSource):
    """Each replica's leader plays and rewards its share of the groups, on an event loop of its own."""

    def __init__(self, setup: Setup, prompts: SampleStream, total_steps: int) -> None:
        super().__init__(setup, prompts, total_steps)
        config, dialogues = self.config, Dialogues(self.config, setup.tokenizer)
        player = create_player(config, dialogues)
        limits = Limits.of(config, setup.data.max_length)
        self.runner = EpisodeRunner(player, dialogues, limits, config.max_concurrent_episodes)
        self.reward_names = [*self.reward_names, *player.reward_names]
        self._opened = False

    def sample(self, prompts: Sequence[Sample], count: int, seed: Sequence[int]) -> list[Group]:
        seeds = np.random.SeedSequence([self.config.seed, *seed]).generate_state(len(prompts) * count)
        own = [
            Assignment(prompts[group], episode, group, int(seeds[episode]))
            for group in self.rewards.own_share(len(prompts)) or ()
            for episode in range(group * count, (group + 1) * count)
        ]
        engine = create_engine(self.sampler, self.params)
        with self._stopwatch.phase("sampling"), evaluating(self._policy.chunks):
            playing = self._start(self._play(own, engine))
            engine.serve(playing)
        played = playing.result()
        with self._stopwatch.phase("rewards"):
            try:
                share = self._rewarded(played)
            finally:
                self._start(self.runner.close(played)).result()
            episodes = self._with_model_rewards(prompts, count, self.rewards.gather(share))
        self._check_failures(episodes)
        rewards = np.stack([each.rewards for each in episodes])
        self._scored = {*(self._scored or ()), *compress(self.reward_names, map(np.any, ~np.isnan(rewards.T)))}
        weights = self.reward_weights(self.config)
        return [Group(prompt, episodes[n * count : (n + 1) * count], weights) for n, prompt in enumerate(prompts)]

    def close(self) -> None:
        if self._opened:
            self._start(self.runner.player.close()).result()
        super().close()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        # One loop for the whole run, because a tool's client sessions are tied to the loop that opened them.
        loop = asyncio.new_event_loop()
        in_background(loop.run_forever)
        return loop

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _play(self, own: Sequence[Assignment], engine: InferenceEngine) -> list[Played]:
        if own and not self._opened:
            await self.runner.player.open()
            self._opened = True
        return await self.runner.play(own, engine)

    def _rewarded(self, played: Sequence[Played]) -> list[Episode] | AbandonedStep:
        """With the values of the reward functions and the player, and NaN in the place of the reward models'."""
        episodes = [self._episode(each) for each in played]
        sound = [index for index, each in enumerate(episodes) if not each.failure]
        scores = self.rewards.call(
            [played[index].session.sample for index in sound],
            [CompletionOutput(episodes[n].tokens, episodes[n].logprobs, episodes[n].truncated) for n in sound],
            self._weight_version,
            [transcript for each in episodes if (transcript := each.transcript)],
        )
        if isinstance(scores, AbandonedStep):
            return scores
        for index, values, reported in zip(sound, *scores, strict=True):
            episode = episodes[index]
            episode.rewards[: len(values)] = values
            transcript = episode.transcript and episode.transcript.portable()
            episodes[index] = dataclasses.replace(episode, reported=reported, transcript=transcript)
        return episodes

    def _episode(self, played: Played) -> Episode:
        rewards = np.full(len(self.reward_names), np.nan)
        outcome, trajectory = played.outcome, played.trajectory
        if outcome is None or trajectory is None:
            return Episode.dropped(played.session.sample, self._weight_version, rewards, str(played.failure))
        rewards[len(self.rewards.names) :] = np.array(outcome.rewards, np.float64)
        turns = played.session.generations
        transcript = Transcript(
            outcome.messages,
            outcome.prompt_length,
            tuple(turn.output.tokens for turn in turns),
            outcome.infos,
            outcome.environment,
        )
        return Episode(
            trajectory.tokens,
            trajectory.trained,
            trajectory.logprobs,
            self._weight_version,
            rewards,
            turns[-1].output.truncated,
            prompt=trajectory.prompt,
            forks=trajectory.forks,
            transcript=transcript,
            stats=played.stats,
        )

    def _with_model_rewards(self, prompts: Sequence[Sample], count: int, episodes: list[Episode]) -> list[Episode]:
        sound = {index: each.transcript for index, each in enumerate(episodes) if each.transcript}
        if sound and self.rewards.models:
            values = self.rewards.from_models([prompts[index // count] for index in sound], list(sound.values()))
            for index, own in zip(sound, values, strict=True):
                episodes[index].rewards[len(self.rewards.functions.names) : len(self.rewards.names)] = own
        return episodes

    def _check_failures(self, episodes: Sequence[Episode]) -> None:
        failures = [each.failure for each in episodes if each.failure]
        if len(failures) > self.config.max_failed_episodes * len(episodes):
            raise AbandonedStep(
                f"{len(failures)} of {len(episodes)} episodes failed, more than --max_failed_episodes "
                f"{self.config.max_failed_episodes:g} allows. The first: {failures[0]}"
            )
