"""Experts' factors as PEFT's `target_parameters` stores them, for the models whose single ones it cannot convert.

PEFT has one A and one B for all experts of a layer. Gate and up have factors of their own here, so together they are
one adapter of twice the rank, whose B is zero between the rows of one and the columns of the other.
"""

from collections.abc import Iterator
from typing import Any

from swift_megatron.models.files.conversions import Stacked
from swift_megatron.models.files.skeleton import Skeleton
from swift_megatron.models.lora.adapter import GATE_UP, PEFT_PREFIX, factor_name


def peft_converts_experts(config: Any) -> bool:
    """Whether PEFT stacks the factors of single experts as it loads them."""
    from transformers.conversion_mapping import _MODEL_TO_CONVERSION_PATTERN

    return _MODEL_TO_CONVERSION_PATTERN.get(config.model_type, config.model_type) in ("mixtral", "qwen2_moe")


def factor_stacks(skeleton: Skeleton, rank: int, *, shared_a: bool = False) -> Iterator[Stacked]:
    """A and B for each stack of experts. With `shared_a`, gate and up start from the same A, as PEFT trains them."""
    for live, stack in skeleton.stacks.items():
        if live.endswith("_bias"):
            continue
        stack = stack.transpose(live) if stack.transposed else stack
        experts, rows, columns = stack.shape
        parts = len(stack.views) // experts
        width = rank if shared_a else rank * parts
        a: dict[str, tuple[int | range, ...]] = {}
        b: dict[str, tuple[int | range, ...]] = {}
        for index, (name, (_, own_rows, own_columns)) in enumerate(stack.views.items()):
            module, expert, first = name.removesuffix(".weight"), index // parts, index % parts * rank % width
            a[factor_name(module, "A")] = range(expert * width + first, expert * width + first + rank), own_columns
            b[factor_name(module, "B")] = own_rows, range(first * experts + expert, (first + rank) * experts, experts)
        # PEFT wraps the module once for each of its parameters, gate and up first.
        wrapper = PEFT_PREFIX + live.rpartition(".")[0] + ".base_layer" * live.endswith(GATE_UP)
        yield Stacked(f"{wrapper}.lora_A.weight", (experts * width, columns), a)
        yield Stacked(f"{wrapper}.lora_B.weight", (rows, experts * width), b)
