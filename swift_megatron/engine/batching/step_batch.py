"""The samples of one optimizer step."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from swift_megatron.types import Completion, Fork, Sample

# Samples that stay together in one micro-batch: a row, or with `--packing` a pack of rows.
PackGroup = list[Sample]
T = TypeVar("T")
Batch = TypeVar("Batch", bound="StepBatch")


class StepBatch(list[PackGroup]):
    """A step's pack groups, in order. Each method that changes something returns a new batch."""

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self for sample in group]

    @property
    def completions(self) -> list[Completion]:
        return [completion for sample in self.samples for completion in sample.completions]

    def map_samples(self, change: Callable[[Sample], Sample]) -> Self:
        return self._with_groups([change(sample) for sample in group] for group in self)

    def map_completions(self, change: Callable[[Completion], Completion]) -> Self:
        return self.map_samples(lambda sample: replace(sample, completions=tuple(map(change, sample.completions))))

    def with_token_values(self, name: str, arrays: Iterable[NDArray[Any]]) -> Self:
        """Attach one array to each completion, in order."""
        remaining = (array.astype(np.float32, copy=False) for array in arrays)
        return self.map_completions(
            lambda each: replace(each, token_values={**each.token_values, name: next(remaining)})
        )

    def with_values(self, values: Iterable[Mapping[str, float]]) -> Self:
        """Attach one set of scalars to each completion, in order."""
        remaining = iter(values)
        return self.map_completions(lambda each: replace(each, values={**each.values, **next(remaining)}))

    def gather(self, items: Iterable[T]) -> list[T]:
        """From an item for each completion here, one for each of the whole batch. This one is whole already."""
        return list(items)

    def _with_groups(self, groups: Iterable[PackGroup]) -> Self:
        changed = copy.copy(self)
        changed[:] = groups
        return changed

    def to_json(self) -> list[Any]:
        """What training reads, as checkpoint format 1 holds it. The columns that only rewards read are left out."""

        def completion(each: Completion) -> dict[str, Any]:
            return {
                "tokens": each.tokens.tolist(),
                "weights": each.weights.tolist(),
                "token_values": {name: array.tolist() for name, array in each.token_values.items()},
                "values": dict(each.values),
            } | ({"forks": [list(map(int, fork)) for fork in each.forks]} if each.forks else {})

        def sample(each: Sample) -> dict[str, Any]:
            completions = list(map(completion, each.completions))
            return {"row": each.row, "prompt": each.prompt.tolist(), "continuations": completions}

        return [list(map(sample, group)) for group in self]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "StepBatch":
        def completion(each: dict[str, Any]) -> Completion:
            token_values = {name: np.array(array, np.float32) for name, array in each["token_values"].items()}
            tokens, weights = np.array(each["tokens"], np.int32), np.array(each["weights"], np.float32)
            forks = tuple(Fork(*fork) for fork in each.get("forks", ()))
            return Completion(tokens, weights, token_values, each["values"], forks)

        def sample(each: dict[str, Any]) -> Sample:
            completions = tuple(map(completion, each["continuations"]))
            return Sample(each["row"], np.array(each["prompt"], np.int32), completions)

        return cls(list(map(sample, group)) for group in stored)
