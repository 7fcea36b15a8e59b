"""A rollout as one rank holds it: only the part that its data-parallel replica trains on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, Self

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from swift_megatron.engine.batching.sharing import packed_length
from swift_megatron.engine.batching.step_batch import StepBatch, T
from swift_megatron.parallel.topology import Topology
from swift_megatron.types import Sample


class ReplicaBatch(StepBatch):
    """One replica's share of one or more steps. Each pack group is a planned micro-batch; an empty one is filler.

    A sample has one completion. Every stage has its tokens, but only the last, which computes the loss, has its token
    values. Scoring passes run the same micro-batches as training, so those values never have to move.

    Attributes:
        all_values: The scalars of every replica's completions, in order. They include "index", the place in the
            rollout; "length", the scored tokens; and "tokens_read", those of its separate sequences.
    """

    def __init__(
        self, steps: Sequence[StepBatch], plan: Callable[[StepBatch], list[list[int]]], topology: Topology
    ) -> None:
        """`steps` are whole, and the same on every rank. `plan` gives this replica's micro-batches of one."""
        self.topology, self._step_size = topology, len(steps[0].samples)
        self.all_values: list[Mapping[str, float]] = []
        counts = []
        for step in steps:
            step = step.with_values(_sizes(*each) for each in enumerate(step.samples, len(self.all_values)))
            self.all_values += [each.values for each in step.completions]
            if not topology.is_last_stage:
                step = step.map_completions(lambda each: replace(each, token_values={}))
            planned = plan(step)
            self.extend([sample for index in indices for sample in step[index]] for indices in planned)
            counts.append(len(planned))
        self._step_starts = list(accumulate(counts, initial=0))

    def step(self, number: int) -> Self:
        """The micro-batches of one step. After the last step the first comes again."""
        number %= len(self._step_starts) - 1
        step = self._with_groups(self[self._step_starts[number] : self._step_starts[number + 1]])
        step.all_values = self.all_values[number * self._step_size : (number + 1) * self._step_size]
        return step

    def with_token_values(self, name: str, arrays: Iterable[NDArray[Any]]) -> Self:
        """Only the last stage reads `arrays`."""
        return super().with_token_values(name, arrays) if self.topology.is_last_stage else self

    def gather(self, items: Iterable[T], *, everywhere: bool = True) -> list[T]:
        """Collective. Only the last stage reads `items`. Without `everywhere`, all but the main rank get none."""
        topology, own = self.topology, []
        if topology.is_replica_leader:
            own = list(zip((each.values["index"] for each in self.completions), items, strict=True))
        shares: list[Any] = [own] + [[]] * (topology.layout.world - 1)
        if len(shares) > 1 and everywhere:
            dist.all_gather_object(shares, own, group=topology.host)
        elif len(shares) > 1:
            dist.gather_object(own, shares if topology.is_main else None, group=topology.host)
        ordered = sorted(chain(*shares), key=lambda pair: pair[0])
        return [item for _, item in ordered] if everywhere or topology.is_main else []


def _sizes(index: int, sample: Sample) -> dict[str, float]:
    length = int(np.count_nonzero(sample.completions[0].weights))
    return {"index": index, "length": length, "tokens_read": packed_length([sample], share_prompts=False)}
