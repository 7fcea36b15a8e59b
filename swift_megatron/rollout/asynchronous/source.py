"""The source that keeps `--max_staleness` rollouts under way while the trainer works."""

import asyncio
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch

from swift_megatron.data.stream import SampleStream
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import evaluating
from swift_megatron.envs.event_loop import EventLoop
from swift_megatron.envs.faults import describe
from swift_megatron.errors import CheckpointError, SwiftMegatronError
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.stop_requests import AbandonedStep, pending_signal
from swift_megatron.rollout.asynchronous.job import Job, Share, settle
from swift_megatron.rollout.asynchronous.reward_thread import RewardThread, portable
from swift_megatron.rollout.asynchronous.servers import Servers
from swift_megatron.rollout.asynchronous.stored import QUEUE_FORMAT, episode_from_json, episode_to_json
from swift_megatron.rollout.asynchronous.waits import Waits
from swift_megatron.rollout.engines.background import OffersBackground
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.rollout.episodes import Episode, Group
from swift_megatron.rollout.routed_experts import experts_to_json, of_single_turn
from swift_megatron.rollout.source import TrainerResources
from swift_megatron.rollout.stored_images import images_from_json, images_to_json
from swift_megatron.rollout.synchronous import SynchronousSource, seed_of
from swift_megatron.tasks.setup import Setup
from swift_megatron.tasks.steps import prompts_per_rollout
from swift_megatron.types import CompletionOutput, Image, Sample
from swift_megatron.utils.metrics import Metric, maximum, mean, total

T = TypeVar("T")
# If a resumed run changes one of these, its queued prompts are sampled again.
_DECIDING_FLAGS = (
    "reward_funcs reward_model temperature top_k top_p repetition_penalty max_completion_length stop_words "
    "tools environment_factory multi_turn_scheduler gym_env use_gym_env agent max_turns router_replay_mode "
    "completion_length_limit_scope max_observation_length "
    "cosine_min_len_value_correct cosine_max_len_value_correct cosine_min_len_value_wrong cosine_max_len_value_wrong "
    "cosine_max_len repetition_n_grams repetition_max_penalty soft_max_length soft_cache_length"
)
_CLOSE_SECONDS = 5.0


class AsynchronousSource(SynchronousSource):
    """A queue of jobs. Whenever prompts are wanted, it is filled up with the present weights.

    What starts when, and what is taken, follows from the step alone, except with `--in_flight_updates`. There each job
    is one prompt, and the first to finish are taken. The data's position counts only the prompts that were taken.
    """

    def __init__(self, setup: Setup, prompts: SampleStream, total_steps: int) -> None:
        super().__init__(setup, prompts, total_steps)
        self._total_steps, self._in_flight = total_steps, self.config.in_flight_updates
        self._rollout_size, self._rollout_steps = prompts_per_rollout(self.config), self.config.steps_per_rollout
        self._queue: list[Job] = []
        # They stay queued until the rollout is complete, because a step that is abandoned has not trained on them.
        self._taken: list[Job] = []
        self._evaluation: list[Job] = []
        self._next_position = 0
        self._waits, self._idle_seconds, self._dropped = Waits(), 0.0, 0
        self._queue_metrics: dict[str, Metric] = {}
        self._failure: AbandonedStep | None = None

    def load(self, trainer: TrainerResources) -> None:
        super().load(trainer)
        self._pipeline, self._topology = trainer.pipeline, trainer.pipeline.topology
        self._reward_thread = RewardThread(self.rewards, self._topology, self.config.seed, in_order=not self._in_flight)
        self._servers: Servers | None = None
        if isinstance(self.sampler, OffersBackground):
            background = self.sampler.background(in_flight=self._in_flight)
            self._servers = Servers(background, in_flight=self._in_flight)

    def sync(self, weight_version: int) -> None:
        if self._servers:
            # Only a job that starts needs a copy of the weights.
            self._weight_version = weight_version
        else:
            super().sync(weight_version)

    def next_groups(self) -> list[Group]:
        groups = super().next_groups()
        self._queue, self._taken = self._untaken, []
        versions = torch.tensor([each.weight_version for group in groups for each in group.episodes])
        staleness = ((self._weight_version - versions) / self._rollout_steps).ceil()
        if self._servers:
            earlier, self._idle_seconds = self._idle_seconds, self._servers.idle_seconds
            self._waits.add("weights", self._idle_seconds - earlier)
        self._queue_metrics = self._waits.take() | {
            "staleness/mean": mean(staleness),
            "staleness/max": maximum(staleness),
            "staleness/dropped_groups": total(torch.tensor(self._dropped)),
        }
        self._dropped = 0
        return groups

    def evaluation_groups(self, prompts: Sequence[Sample]) -> list[Group]:
        self._evaluation = [Job(None, prompts, self.config.num_generations_eval)]
        with self._apart_from_waits():
            self._start(self._evaluation[0], self._weight_version)
            groups = self._collect(self._await(self._evaluation, 1))
        self._evaluation = []
        return groups

    def take_metrics(self) -> dict[str, Metric]:
        metrics, self._queue_metrics = self._queue_metrics, {}
        return super().take_metrics() | metrics

    def summary(self) -> dict[str, str]:
        overlap = "sampling and rewards overlap" if self._servers else "the waiting for rewards and tools overlaps"
        timing = "weights change in flight, so results depend on timing" if self._in_flight else "on a fixed schedule"
        line = f"up to {self.config.max_staleness} rollout(s) ahead, {timing}\n{overlap} training"
        return super().summary() | {"Async": line}

    def advice(self) -> str | None:
        return self._waits.advice() if self.config.max_staleness else None

    def state_dict(self) -> dict[str, Any]:
        """The weights of queued jobs will be gone, so it waits for them. Of the rest, only the prompts are kept."""
        if not self._queue:
            return {}
        started = [job for job in self._queue if job.version is not None]
        if started and not self._in_flight:
            try:
                with self._apart_from_waits():
                    self._await(started, len(started))
            except AbandonedStep as error:
                self._failure = error
        jobs = [self._job_to_json(job) for job in self._queue]
        positions = [job["position"] + offset for job in jobs for offset in range(job["size"])]
        in_order = positions == list(range(self._next_position - len(positions), self._next_position))
        stored = {"format": QUEUE_FORMAT, "flags": self._deciding_flags(), "next_position": self._next_position}
        return {"queue": stored | {"in_order": in_order, "jobs": jobs}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stream = self._prompts
        self._next_position = taken = stream.position
        if not (stored := state.get("queue")):
            return
        if stored["format"] != QUEUE_FORMAT:
            raise CheckpointError(
                f"The checkpoint's queued rollouts have format {stored['format']}, and this release reads format "
                f"{QUEUE_FORMAT}. Upgrade swift_megatron."
            )
        first, self._next_position = min(each["position"] for each in stored["jobs"]), stored["next_position"]
        stream.seek(first)
        prompts = StepBatch(stream.take(self._next_position - first)).samples
        stream.position = taken
        usable = stored["flags"] == self._deciding_flags()
        for each in stored["jobs"]:
            size, count = 1 if self._in_flight else each["size"], self.config.num_generations
            images = images_from_json(each["images"]) if "images" in each else [()] * len(each.get("episodes", ()))
            for offset in range(0, each["size"], size):
                position = each["position"] + offset
                self._queue.append(job := Job(position, prompts[position - first :][:size], count))
                if usable and "episodes" in each:
                    own = slice(offset * count, (offset + size) * count)
                    self._restore(job, each, each["episodes"][own], images[own])

    def abandon(self) -> None:
        self._reward_thread.close()
        for job in self._jobs:
            job.cancel()
        if self._servers and self._topology.is_main:
            wait([self._spawn(self._servers.stop())], _CLOSE_SECONDS)
        super().abandon()

    def close(self) -> None:
        self.abandon()
        super().close()

    @property
    def _jobs(self) -> list[Job]:
        return [*self._queue, *self._evaluation]

    @property
    def _untaken(self) -> list[Job]:
        taken = set(self._taken)
        return [job for job in self._queue if job not in taken]

    def _sample_next_prompts(self) -> list[Group]:
        if self._failure:
            raise self._failure
        jobs = self._fill_queue()
        # A resumed queue may begin with jobs of one prompt, but never ends a rollout inside a job.
        count = self._rollout_size // len(jobs[0].prompts)
        jobs = self._await(jobs if self._in_flight else jobs[:count], count)
        groups = self._collect(jobs)
        self._taken += jobs
        self._prompts.position += self._rollout_size
        return groups

    def _fill_queue(self) -> list[Job]:
        """The jobs that may be taken now or within `--max_staleness` rollouts, all started."""
        now, size, steps = self._weight_version, self._rollout_size, self._rollout_steps
        later_rollouts = max(0, self._total_steps - now - 1) // steps
        wanted = size * (1 + min(self.config.max_staleness, later_rollouts))
        for _ in range(0, wanted - sum(len(job.prompts) for job in self._untaken), 1 if self._in_flight else size):
            prompts = StepBatch(self._prompts.take(1 if self._in_flight else size)).samples
            self._queue.append(Job(self._next_position, prompts, self.config.num_generations))
            self._next_position += len(prompts)
            self._prompts.position -= len(prompts)
        jobs, before = [], 0
        for job in self._untaken:
            if before >= wanted:
                break
            step = now + before // size * steps
            earliest_use = now if self._in_flight else step
            if job.version is not None and earliest_use - job.version > self.config.max_staleness * steps:
                job = self._drop(job)
            if job.version is None:
                self._start(job, step)
            jobs.append(job)
            before += len(job.prompts)
        return jobs

    def _drop(self, job: Job) -> Job:
        """Its episodes are too old. Its prompts keep their place."""
        job.cancel()
        self._dropped += len(job.prompts)
        fresh = self._queue[self._queue.index(job)] = Job(job.position, job.prompts, job.count)
        return fresh

    def _start(self, job: Job, step: int) -> None:
        if self._servers:
            with self._stopwatch.phase("sampling"):
                self._policy.sync_params()
                self._servers.capture(self._weight_version)
        job.own = self._own_share(job)
        self._begin_sampling(job, self._weight_version)
        job.version, job.step = self._weight_version, step
        self._reward_thread.add(job)

    def _own_share(self, job: Job) -> range:
        if self._servers:
            return range(len(job.prompts) if self._topology.is_main else 0)
        return self.rewards.own_share(len(job.prompts)) or range(0)

    def _params_of(self, job: Job) -> SamplingParams:
        return self.evaluation_params if job.position is None else self.params

    def _begin_sampling(self, job: Job, version: int) -> None:
        requests, params = self._requests(job.prompts, job.count, seed_of(job.position)), self._params_of(job)

        def finish(groups: Sequence[Sequence[CompletionOutput]]) -> None:
            episodes = [self._unrewarded(each, version) for each in chain(*groups)]
            job.routed_experts = [each.routed_experts for each in episodes]
            settle(job.sampled, episodes[job.own_episodes])

        async def on_servers(servers: Servers) -> None:
            async with servers.holding(version):
                finish(await all_of([servers.sampler.complete(each, params) for each in requests]))

        if not self._servers:
            with self._stopwatch.phase("sampling"), evaluating(self._policy.chunks):
                finish(self.sampler.generate(requests, params))
        elif job.own:
            self._run_for(job, on_servers(self._servers))
        else:
            finish([])

    def _unrewarded(self, output: CompletionOutput, version: int) -> Episode:
        cut, rewards = self.params.cut(output), np.full(len(self.reward_names), np.nan)
        episode = Episode(cut.tokens, np.ones(len(cut.tokens), bool), cut.logprobs, version, rewards, cut.truncated)
        return self._with_versions(replace(episode, routed_experts=of_single_turn(cut)), [cut])

    def _with_versions(self, episode: Episode, turns: Sequence[CompletionOutput]) -> Episode:
        if not self._in_flight or episode.failure:
            return episode
        versions = np.concatenate([turn.versions for turn in turns if turn.versions is not None])
        return replace(episode, versions=versions, weight_version=int(versions.min()))

    @cached_property
    def _loop(self) -> EventLoop:
        return EventLoop()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._loop.start(work)

    def _run_for(self, job: Job, work: Coroutine[Any, Any, None]) -> None:
        def on_end(ended: Future[None]) -> None:
            error = None if ended.cancelled() else ended.exception()
            cause = f"No episode can be played: {describe(error)}." if error else "The rollout was broken off."
            # Ctrl-C also reaches the processes that the run has started.
            failure = AbandonedStep(str(error) if isinstance(error, SwiftMegatronError) else cause, pending_signal())
            settle(job.sampled, failure)

        job.work = self._spawn(work)
        job.work.add_done_callback(on_end)

    def _await(self, jobs: Sequence[Job], count: int) -> list[Job]:
        """Collective. That many of the jobs, once they are rewarded or have failed on every rank."""
        self._wait_on_this_rank(jobs, count)
        done = [place for place, job in enumerate(jobs) if job.rewarded.done()][:count]
        # The main rank is the first, and only it has episodes where there is a choice.
        with self._stopwatch.phase("rewards"), self._waits.waiting_for("rewards"):
            return [jobs[place] for place in gather_objects(done, self._topology.host)[0]]

    def _wait_on_this_rank(self, jobs: Sequence[Job], count: int) -> None:
        with self._stopwatch.phase("sampling"), self._waits.waiting_for("sampling"):
            _wait_for_some([job.sampled for job in jobs], count)
        with self._stopwatch.phase("rewards"), self._waits.waiting_for("rewards"):
            _wait_for_some([job.rewarded for job in jobs], count)

    @contextmanager
    def _apart_from_waits(self) -> Iterator[None]:
        """A save's or an evaluation's waiting says nothing about the balance of the two sides."""
        waits, self._waits = self._waits, Waits()
        idle = self._servers.idle_seconds if self._servers else 0.0
        try:
            yield
        finally:
            self._waits = waits
            self._idle_seconds += self._servers.idle_seconds - idle if self._servers else 0.0

    def _collect(self, jobs: Sequence[Job]) -> list[Group]:
        episodes: list[Episode] = []
        for job, share in zip(jobs, self._gather(jobs, [job.rewarded.result() for job in jobs]), strict=True):
            if isinstance(share, AbandonedStep):
                raise share
            episodes += self._repeatable(job, share)
        with self._stopwatch.phase("rewards"):
            self._finish(jobs, episodes)
        return self._grouped([prompt for job in jobs for prompt in job.prompts], episodes)

    def _gather(self, jobs: Sequence[Job], own: Sequence[Share]) -> list[Share]:
        """Collective. For each job, the episodes of all ranks, or the first failure."""
        parts = [(job.own.start, share if job.own else []) for job, share in zip(jobs, own, strict=True)]
        wholes: list[Share] = []
        for job, *everyones in zip(jobs, *gather_objects(parts, self._topology.host), strict=True):
            shares = [share for _, share in sorted(everyones, key=lambda part: part[0])]
            failure = next((each for each in shares if isinstance(each, AbandonedStep)), None)
            wholes.append(failure or job.with_own_experts(list(chain(*shares))))
        return wholes

    def _repeatable(self, job: Job, episodes: list[Episode]) -> list[Episode]:
        """Collective. The job's episodes, without what timing has left in them."""
        return episodes

    def _finish(self, jobs: Sequence[Job], episodes: Sequence[Episode]) -> None:
        """Collective. Reward models run on the trainer's devices, and so only now."""
        if self.rewards.models:
            rows = [row for job in jobs for row in job.rows]
            values = self.rewards.from_models(rows, self.rewards.texts(rows, [each.tokens for each in episodes]))
            for episode, own in zip(episodes, values, strict=True):
                episode.rewards[len(self.rewards.functions.names) :] = own

    def _deciding_flags(self) -> dict[str, Any]:
        flags = self.config.model_dump(mode="json", include=set(_DECIDING_FLAGS.split()))
        vision = self.setup.source.architecture.vision
        limits = vision.processor.changed_settings if vision and vision.processor else None
        return flags | ({"image_limits": limits} if limits else {})

    def _job_to_json(self, job: Job) -> dict[str, Any]:
        """Collective. After a reward has failed, its completions are kept for the mended one."""
        stored: dict[str, Any] = {"position": job.position, "size": len(job.prompts)}
        for stage, future in (("rewarded", job.rewarded), ("sampled", job.sampled)) if job.version is not None else ():
            own = future.result() if future.done() else AbandonedStep("It has not ended.")
            [whole] = self._gather([job], [own if isinstance(own, AbandonedStep) else portable(own)])
            if not isinstance(whole, AbandonedStep) and self._can_resume(whole, rewarded=stage == "rewarded"):
                whole = self._repeatable(job, whole)
                experts = experts_to_json(whole)
                episodes = list(map(episode_to_json, whole, experts)) if self._topology.is_main else []
                if self._topology.is_main and any(each.images for each in whole):
                    stored["images"] = images_to_json([each.images for each in whole])
                return stored | {"stage": stage, "version": job.version, "step": job.step, "episodes": episodes}
        return stored

    def _can_resume(self, episodes: Sequence[Episode], *, rewarded: bool) -> bool:
        return True

    def _restore(
        self, job: Job, stored: dict[str, Any], episodes: list[dict[str, Any]], images: Sequence[tuple[Image, ...]]
    ) -> None:
        job.version, job.step, job.own = stored["version"], stored["step"], self._own_share(job)
        pairs = zip(episodes[job.own_episodes], images[job.own_episodes], strict=True)
        own = [episode_from_json(episode, seen) for episode, seen in pairs]
        job.sampled.set_result(own)
        if stored["stage"] == "rewarded":
            job.rewarded.set_result(own)
        else:
            self._reward_thread.add(job)


async def all_of(calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """As `asyncio.gather`, but the first failure ends the others."""
    tasks = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _wait_for_some(futures: Sequence[Future[Any]], count: int) -> None:
    while len(futures) - len(pending := [each for each in futures if not each.done()]) < count:
        wait(pending, return_when=FIRST_COMPLETED)
