"""Calls the reward functions on a thread of their own, while the trainer goes on."""

import queue
from collections.abc import Sequence
from dataclasses import replace

import torch

from swift_megatron.parallel.stop_requests import AbandonedStep
from swift_megatron.parallel.topology import Topology
from swift_megatron.rewards.own_generator import OwnGenerator
from swift_megatron.rewards.watchdog import BrokenOff
from swift_megatron.rollout.asynchronous.job import Job, settle
from swift_megatron.rollout.episodes import Episode
from swift_megatron.rollout.rewards import RolloutRewards
from swift_megatron.types import CompletionOutput
from swift_megatron.utils.background import in_background


class RewardThread:
    """One call at a time, so that a reward need not be thread-safe. After a failure it calls none again.

    Args:
        in_order: One call for each job, in the order of `add`. Otherwise one for all that have been sampled by then.
    """

    def __init__(self, rewards: RolloutRewards, topology: Topology, seed: int, *, in_order: bool) -> None:
        self._rewards, self._topology, self._seed, self._in_order = rewards, topology, seed, in_order
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._unfinished: set[Job] = set()
        self._failure: AbandonedStep | None = None
        self._generator = OwnGenerator()
        rewards.functions.watchdog.leave_behind = self._leave_behind
        in_background(self._run).add_done_callback(lambda ended: self._crashed(ended.exception()))

    def add(self, job: Job) -> None:
        self._unfinished.add(job)
        job.rewarded.add_done_callback(lambda _: self._unfinished.discard(job))
        if self._failure:
            settle(job.rewarded, self._failure)
        elif self._in_order:
            self._waiting.put(job)
        else:
            job.sampled.add_done_callback(lambda _: self._waiting.put(job))

    def close(self) -> None:
        self._fail(AbandonedStep("The run has ended."))

    def _run(self) -> None:
        if self._topology.device.type == "cuda":
            # Each thread starts on the first card.
            torch.cuda.set_device(self._topology.device)
        while job := self._waiting.get():
            ready = [job, *(self._waiting.get() for _ in range(0 if self._in_order else self._waiting.qsize()))]
            shares = {}
            for each in filter(None, ready):
                if isinstance(share := each.sampled.result(), AbandonedStep):
                    settle(each.rewarded, share)
                elif not each.rewarded.done():
                    shares[each] = list(share)
            if self._failure:
                return
            if shares:
                self._score(shares)

    def _score(self, shares: dict[Job, list[Episode]]) -> None:
        rows = {job: job.rows[job.own_episodes] for job in shares}
        places = [(job, index) for job, share in shares.items() for index, each in enumerate(share) if not each.failure]
        sound, step = [shares[job][index] for job, index in places], min(job.step for job in shares)
        # A save may lie between jobs that differ in these, and a resumed run must draw the same numbers.
        occasion = {(job.version, job.position is None) for job in shares}
        with self._generator.seeded(self._topology.step_seed(self._seed, step), occasion):
            scores = self._rewards.call(
                [rows[job][index] for job, index in places],
                [CompletionOutput(each.tokens, each.logprobs, each.truncated) for each in sound],
                step,
                [each.transcript for each in sound if each.transcript],
            )
        if isinstance(scores, AbandonedStep):
            self._fail(scores)
            return
        for (job, index), episode, values, reported in zip(places, sound, *scores, strict=True):
            rewards = episode.rewards.copy()
            rewards[: len(values)] = values
            shares[job][index] = replace(episode, rewards=rewards, reported=reported)
        for job, share in shares.items():
            settle(job.rewarded, portable(share))

    def _leave_behind(self, verdict: BrokenOff) -> None:
        self._fail(AbandonedStep(str(verdict), verdict.stop_signal))

    def _crashed(self, error: BaseException | None) -> None:
        if error:
            self._fail(AbandonedStep(f"The rewards could not be called: {type(error).__name__}: {error}."))

    def _fail(self, failure: AbandonedStep) -> None:
        self._failure = self._failure or failure
        self._waiting.put(None)
        for job in self._unfinished.copy():
            settle(job.rewarded, self._failure)


def portable(episodes: Sequence[Episode]) -> list[Episode]:
    return [replace(each, transcript=each.transcript.portable()) if each.transcript else each for each in episodes]
