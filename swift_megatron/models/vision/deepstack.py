"""Features of an image that are added to its tokens after each of the first layers, as in Qwen3-VL."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any


def deepstack_names(layers: Iterable[int]) -> list[str]:
    """Those under which the features for these layers are carried."""
    return [f"deepstack.{index}" for index in layers]


def add_after_layers(layers: Sequence[Any], depth: int) -> None:
    """Of a chunk's layers, those among the model's first `depth`. A hook also runs where its layer is recomputed."""
    for layer in layers:
        if layer.layer_number <= depth:
            (name,) = deepstack_names([layer.layer_number - 1])
            layer.register_forward_hook(functools.partial(_add, name), with_kwargs=True)


def _add(name: str, layer: Any, args: Any, kwargs: dict[str, Any], output: tuple[Any, ...]) -> tuple[Any, ...]:
    carried = kwargs["packed_seq_params"].carried
    return (output[0] + carried[name], *output[1:]) if name in carried else output
