"""A step is a list of units: samples that stay together in one micro-batch, such as a row or a pack of rows."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_megatron.types import Continuation, Sample

Unit = list[Sample]


def samples_of(units: Sequence[Unit]) -> list[Sample]:
    return [sample for unit in units for sample in unit]


def continuations_of(units: Sequence[Unit]) -> list[Continuation]:
    return [continuation for sample in samples_of(units) for continuation in sample.continuations]


def map_samples(units: Sequence[Unit], change: Callable[[Sample], Sample]) -> list[Unit]:
    return [[change(sample) for sample in unit] for unit in units]


def map_continuations(units: Sequence[Unit], change: Callable[[Continuation], Continuation]) -> list[Unit]:
    return map_samples(
        units, lambda sample: dataclasses.replace(sample, continuations=tuple(map(change, sample.continuations)))
    )


def with_token_values(units: Sequence[Unit], name: str, arrays: Iterable[NDArray[Any]]) -> list[Unit]:
    """Attach one array to each continuation, in order."""
    remaining = (array.astype(np.float32, copy=False) for array in arrays)
    return map_continuations(
        units, lambda each: dataclasses.replace(each, token_values={**each.token_values, name: next(remaining)})
    )


def with_values(units: Sequence[Unit], values: Iterable[Mapping[str, float]]) -> list[Unit]:
    """Attach one set of scalars to each continuation, in order."""
    remaining = iter(values)
    return map_continuations(units, lambda each: dataclasses.replace(each, values={**each.values, **next(remaining)}))


def units_to_json(units: Sequence[Unit]) -> list[Any]:
    """What training reads of the units. The dataset's other columns, which only rewards read, are left out."""

    def continuation(each: Continuation) -> dict[str, Any]:
        return {
            "tokens": each.tokens.tolist(),
            "weights": each.weights.tolist(),
            "token_values": {name: array.tolist() for name, array in each.token_values.items()},
            "values": dict(each.values),
        }

    return [
        [
            {
                "row": each.row,
                "prompt": each.prompt.tolist(),
                "continuations": list(map(continuation, each.continuations)),
            }
            for each in unit
        ]
        for unit in units
    ]


def units_from_json(stored: list[Any]) -> list[Unit]:
    def continuation(each: dict[str, Any]) -> Continuation:
        token_values = {name: np.array(array, np.float32) for name, array in each["token_values"].items()}
        return Continuation(
            np.array(each["tokens"], np.int32), np.array(each["weights"], np.float32), token_values, each["values"]
        )

    return [
        [
            Sample(each["row"], np.array(each["prompt"], np.int32), tuple(map(continuation, each["continuations"])))
            for each in unit
        ]
        for unit in stored
    ]
