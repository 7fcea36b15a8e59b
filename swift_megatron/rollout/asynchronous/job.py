"""Some prompts on their way to rewarded episodes."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field, replace
from typing import TypeVar

from swift_megatron.parallel.stop_requests import AbandonedStep
from swift_megatron.rollout.episodes import Episode
from swift_megatron.types import RoutedExperts, Sample

T = TypeVar("T")
# One rank's episodes, or why it has none.
Share = list[Episode] | AbandonedStep


@dataclass(eq=False)
class Job:
    """Every rank has each job, and the futures of its own share.

    Attributes:
        position: The first prompt's place in the data; None in an evaluation.
        count: Episodes of each prompt.
        version: The optimizer steps behind the weights that it started with; None until it has started.
        step: The step that it is meant for, which is what its rewards see.
        own: The prompts whose episodes this rank holds and rewards.
        sampled: The episodes before the reward functions have seen them.
        rewarded: The same afterwards.
        work: What runs for it on the event loop.
        close_errors: The places of the rows whose environments failed to close, and why.
        routed_experts: This rank's, of all single-turn episodes: it may hold those that another rank rewards.
    """

    position: int | None
    prompts: Sequence[Sample]
    count: int
    version: int | None = None
    step: int = 0
    own: range = range(0)
    sampled: Future[Share] = field(default_factory=Future)
    rewarded: Future[Share] = field(default_factory=Future)
    work: Future[None] | None = None
    close_errors: list[tuple[str, str]] = field(default_factory=list)
    routed_experts: Sequence[RoutedExperts | None] = ()

    @property
    def rows(self) -> list[Sample]:
        """The prompt of each episode."""
        return [prompt for prompt in self.prompts for _ in range(self.count)]

    @property
    def own_episodes(self) -> slice:
        return slice(self.own.start * self.count, self.own.stop * self.count)

    def with_own_experts(self, episodes: list[Episode]) -> list[Episode]:
        if not any(self.routed_experts):
            return episodes
        return [replace(each, routed_experts=own) for each, own in zip(episodes, self.routed_experts, strict=True)]

    def cancel(self) -> None:
        for future in self.sampled, self.rewarded:
            settle(future, AbandonedStep("The rollout was broken off."))
        if self.work:
            self.work.cancel()


def settle(future: Future[T], result: T) -> None:
    """The first result counts: work that was given up may still end."""
    with contextlib.suppress(InvalidStateError):
        future.set_result(result)
