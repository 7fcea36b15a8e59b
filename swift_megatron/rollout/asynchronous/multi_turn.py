"""Multi-turn episodes that go on while the trainer works."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.io.readers import place_of
from swift_megatron.data.stream import SampleStream
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import evaluating
from swift_megatron.envs.faults import describe
from swift_megatron.envs.runner import Assignment, Played
from swift_megatron.envs.session import TurnSampler
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.stop_requests import AbandonedStep
from swift_megatron.rollout.asynchronous.job import Job, settle
from swift_megatron.rollout.asynchronous.older_weights import OlderWeights
from swift_megatron.rollout.asynchronous.relay import SETTLE_SECONDS, Relay
from swift_megatron.rollout.asynchronous.servers import ServedTurns
from swift_megatron.rollout.asynchronous.source import AsynchronousSource, all_of
from swift_megatron.rollout.engines.create import create_engine
from swift_megatron.rollout.episodes import Episode
from swift_megatron.rollout.multi_turn import MultiTurnSource
from swift_megatron.rollout.synchronous import seed_of
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import Completion, Sample

T = TypeVar("T")


class AsynchronousMultiTurnSource(AsynchronousSource, MultiTurnSource):
    """Servers answer a turn at any time. The built-in sampler answers only while the trainer waits for a job."""

    def __init__(self, setup: Setup, prompts: SampleStream, total_steps: int) -> None:
        super().__init__(setup, prompts, total_steps)
        most = self.config.max_concurrent_episodes
        self._slots = asyncio.Semaphore(most) if most else contextlib.nullcontext()
        # The jobs that may still ask the built-in sampler for a turn, on any rank.
        self._relays: dict[Job, Relay] = {}
        # The jobs whose log-probs `_repeatable` is to replace.
        self._unscored: set[Job] = set()
        self._broken_off: AbandonedStep | None = None

    def _spawn(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._supervisor.start(work)

    @cached_property
    def _opening(self) -> Future[None]:
        return self._spawn(self._supervisor.open_player())

    @cached_property
    def _older_weights(self) -> OlderWeights:
        return OlderWeights(self._policy.chunks)

    def _begin_sampling(self, job: Job, version: int) -> None:
        served = self._servers and ServedTurns(self._servers.sampler, self._params_of(job))
        sampler: TurnSampler = served or self._relays.setdefault(job, Relay())
        if not self._servers and not _needs_the_samplers_own(self.config):
            self._unscored.add(job)
        if not job.own:
            settle(job.sampled, [])
            return
        # Its own copies of the rows tell its sessions from those of other jobs.
        rows = [replace(prompt) for prompt in job.prompts]
        assignments = self._assignments(rows, job.count, seed_of(job.position), job.own, self._params_of(job))
        if self._in_flight:
            # A group's number chooses its server.
            assignments = [replace(each, group=each.group + (job.position or 0)) for each in assignments]
        self._run_for(job, self._play_job(job, version, assignments, sampler, self._opening))

    async def _play_job(
        self, job: Job, version: int, assignments: Sequence[Assignment], sampler: TurnSampler, opening: Future[None]
    ) -> None:
        async def play(assignment: Assignment) -> Played:
            async with self._slots:
                return (await self.runner.play([assignment], sampler))[0]

        played: list[Played] = []
        try:
            async with self._servers.holding(version) if self._servers else contextlib.nullcontext():
                await asyncio.shield(asyncio.wrap_future(opening))
                played = await all_of(list(map(play, assignments)))
            settle(job.sampled, [self._unrewarded_episode(each, version) for each in played])
            await asyncio.shield(asyncio.wrap_future(job.rewarded))
        finally:
            rows = {each.sample for each in assignments}
            await self.runner.close([Played(each) for each in self.runner.sessions.copy() if each.sample in rows])
            sessions = (each.session for each in played)
            job.close_errors += [
                (place_of(each.sample), describe(error)) for each in sessions for error in each.close_errors
            ]

    def _unrewarded_episode(self, played: Played, version: int) -> Episode:
        turns = [turn.output for turn in played.session.generations]
        return self._with_versions(self._episode_rewards.unrewarded(played, version), turns)

    def _wait_on_this_rank(self, jobs: Sequence[Job], count: int) -> None:
        if self._broken_off:
            raise self._broken_off
        start, self._serving_seconds, self._rewards_since = time.perf_counter(), 0.0, 0.0
        try:
            with self._stopwatch.phase("sampling"):
                self._supervisor.run(self._until_ended(jobs, count), self._serve if self._relays else Future.result)
        except AbandonedStep as error:
            self._broken_off = error
            for job in self._jobs:
                if not job.sampled.done():
                    job.cancel()
            raise
        waited = time.perf_counter() - start - self._serving_seconds
        for_rewards = time.perf_counter() - self._rewards_since if self._servers else 0.0
        self._waits.add("sampling", waited - for_rewards)
        self._waits.add("rewards", for_rewards)
        if self._relays:
            playing = gather_objects([not job.sampled.done() for job in self._relays], self._topology.host)
            unfinished = map(any, zip(*playing, strict=True))
            self._relays = dict(itertools.compress(self._relays.items(), unfinished))
        self._unscored &= {*self._queue}
        needed = {*self._relays, *self._unscored}
        self._older_weights.keep_only({job.version for job in needed})
        if any(job.version == self._weight_version for job in needed - {*jobs}):
            self._older_weights.keep_present(self._weight_version)

    async def _until_ended(self, jobs: Sequence[Job], count: int) -> None:
        await _some_of([job.sampled for job in jobs], count)
        self._rewards_since = time.perf_counter()
        await _some_of([job.rewarded for job in jobs], count)
        closing = [job.work for job in jobs if job.work and job.rewarded.done() and job.sampled.done()]
        await _some_of(closing, len(closing))
        # Turns that are answered now have their tools run during the step.
        while self._relays:
            await asyncio.sleep(SETTLE_SECONDS)
            if not any(relay.asked for relay in self._relays.values()):
                return

    def _serve(self, watching: Future[Any]) -> None:
        """Collective. Until every rank's `watching` is done, sample for the oldest job that has turns to ask."""
        self._policy.sync_params()
        while True:
            states = gather_objects(
                (watching.done(), [each.asked for each in self._relays.values()]), self._topology.host
            )
            if any(done for done, _ in states):
                return
            asked = map(any, zip(*(counts for _, counts in states), strict=True))
            if job := next(itertools.compress(self._relays, asked), None):
                self._serve_job(job, watching)
            else:
                wait([watching], SETTLE_SECONDS)

    def _serve_job(self, job: Job, watching: Future[Any]) -> None:
        relay, start, done = self._relays[job], time.perf_counter(), Future[None]()

        def wanted_elsewhere() -> bool:
            others = (each.asked for each in self._relays.values() if each is not relay)
            return job.sampled.done() or watching.done() or any(others)

        def on_verdict(_: object) -> None:
            # After one, the loop may stand still.
            if watching.exception() or watching.result():
                settle(done, None)

        with self._older_weights.swapped_in(job.version), evaluating(self._policy.chunks):
            engine = create_engine(self.sampler, self._params_of(job))
            self._spawn(relay.connect(engine, wanted_elsewhere)).add_done_callback(lambda _: settle(done, None))
            watching.add_done_callback(on_verdict)
            engine.serve(done)
        self._serving_seconds += time.perf_counter() - start - relay.idle_seconds

    def _repeatable(self, job: Job, episodes: list[Episode]) -> list[Episode]:
        """The sampler rounds differently in each batch, and timing forms its batches. A scoring pass does not."""
        if job not in self._unscored or job.version not in self._older_weights:
            return episodes
        sound = {index: each for index, each in enumerate(episodes) if not each.failure}
        rows, temperature = job.rows, self.config.temperature
        batch = StepBatch([_as_sample(rows[index], each)] for index, each in sound.items())
        if not batch:
            return episodes
        self._policy.sync_params()
        with self._stopwatch.phase("scoring"), self._older_weights.swapped_in(job.version):
            batch = self._pipeline.compute_token_values(
                self._policy.chunks, batch, "sampled", lambda forward: forward.logprobs(temperature)
            )
        scored = dict(zip(sound, (each.token_values["sampled"] for each in batch.completions), strict=True))
        return [replace(each, logprobs=scored.get(index, each.logprobs)) for index, each in enumerate(episodes)]

    def _finish(self, jobs: Sequence[Job], episodes: Sequence[Episode]) -> None:
        own = [fault for job in jobs for fault in job.close_errors]
        faults = list(itertools.chain(*gather_objects(own, self._topology.host)))
        self._fault_log.warn("an environment failed to close", faults)
        rows = [row for job in jobs for row in job.rows]
        self._take_stock(rows, episodes)
        self._episode_rewards.add_from_models(rows, episodes)

    def _can_resume(self, episodes: Sequence[Episode], *, rewarded: bool) -> bool:
        """Episodes that would stop the resumed run again are played anew, as are those whose rewards need them open."""
        failed = sum(bool(each.failure) for each in episodes)
        needs_environments = self.config.environment_factory and self.config.reward_funcs and not rewarded
        return failed <= self.config.max_failed_episodes * len(episodes) and not needs_environments


def _needs_the_samplers_own(config: TrainConfig) -> bool:
    """Whether the loss is to read log-probs that a scoring pass would not give."""
    corrects = bool(config.rollout_importance_sampling_mode) or config.off_policy_sequence_mask_delta is not None
    return corrects or config.router_replay_mode == "R3"


def _as_sample(row: Sample, episode: Episode) -> Sample:
    completion = Completion(episode.tokens, episode.policy_mask.astype(np.float32), forks=episode.forks)
    return episode.as_sample(row, completion)


async def _some_of(futures: Sequence[Future[Any]], count: int) -> None:
    """Leaves the futures alone if it is cancelled."""
    loop, ended = asyncio.get_running_loop(), asyncio.Semaphore(0)
    for future in futures:
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.release))
    for _ in range(count):
        await ended.acquire()
