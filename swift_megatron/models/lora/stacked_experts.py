"""Experts' factors as PEFT's `target_parameters` stores them: one A and one B for all experts of a layer.

Where PEFT made the adapter, gate and up share their A. Where they have factors of their own, they are stored as one
adapter of twice the rank, whose B is zero between the rows of one and the columns of the other.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from swift_megatron.errors import ModelError
from swift_megatron.models.files.conversions import Stacked
from swift_megatron.models.files.skeleton import Skeleton
from swift_megatron.models.lora.adapter import GATE_UP, PEFT_PREFIX, Adapter, GateUp, factor_name


def peft_converts_experts(config: Any) -> bool:
    """Whether PEFT stacks the factors of single experts as it loads them."""
    from transformers.conversion_mapping import _MODEL_TO_CONVERSION_PATTERN

    return _MODEL_TO_CONVERSION_PATTERN.get(config.model_type, config.model_type) in ("mixtral", "qwen2_moe")


def stacked_in(skeleton: Skeleton) -> dict[str, str]:
    """The parameter of transformers' that holds the weight of each expert's projection."""
    stacks = {live: stack for live, stack in skeleton.stacks.items() if not live.endswith("_bias")}
    return {name.removesuffix(".weight"): live for live, stack in stacks.items() for name in stack.names}


def with_stacks(adapter: Adapter, skeleton: Skeleton, *, train_apart: bool = False) -> Adapter:
    """A saved adapter, whose files then give each expert's factors.

    Args:
        train_apart: Gate and up get an A each, as they always did in the runs of earlier releases.
    """
    files = adapter.files
    held = {module: live for module, live in stacked_in(skeleton).items() if adapter.targets_parameter(live)}
    ranks = {live: adapter.rank_of(live) for live in dict.fromkeys(held.values())}
    if not any(stack.stored in files.shapes for stack in factor_stacks(skeleton, ranks, "shared")):
        # A checkpoint's shards hold single experts, beside the config of their stacked form.
        shared = any(factor_name(module, "A") not in files.shapes for module in held)
        return dataclasses.replace(adapter, stacked_in=held, gate_up="shared" if shared else "halves")
    for stack in factor_stacks(skeleton, ranks, "shared"):
        if (shape := files.shapes.get(stack.stored)) != stack.shape:
            found = f"has shape {shape}, not {stack.shape}" if shape else "is missing"
            raise ModelError(
                f"{files.folder}: {stack.stored} {found}. Give an adapter of this model, with its own config."
            )

    def is_block_diagonal(stack: Stacked) -> bool:
        rest = files.read(stack.stored).clone()
        for name in stack.names:
            rest[stack.index(name)] = 0
        return not rest.any()

    # PEFT writes its version, and would go on to train the whole of B.
    made_here = train_apart or "peft_version" not in adapter.description.json("adapter_config.json")
    doubled = made_here and (GATE_UP, 2 * adapter.rank) in adapter.rank_pattern
    gate_up: GateUp = "copies" if train_apart else "shared"
    if doubled and all(map(is_block_diagonal, factor_stacks(skeleton, ranks, "halves"))):
        gate_up = "halves"
    stacks = tuple(factor_stacks(skeleton, ranks, gate_up))
    return dataclasses.replace(adapter, stacks=stacks, stacked_in=held, gate_up=gate_up)


def factor_stacks(skeleton: Skeleton, ranks: Mapping[str, int], gate_up: GateUp) -> Iterator[Stacked]:
    """A and B for each of the stacks of experts in `ranks`, which has the rank that PEFT gives it."""
    for live, width in ranks.items():
        stack = skeleton.stacks[live]
        stack = stack.transpose(live) if stack.transposed else stack
        experts, rows, columns = stack.shape
        parts = len(stack.views) // experts
        rank = width // parts if gate_up == "halves" else width
        a: dict[str, tuple[int | range, ...]] = {}
        b: dict[str, tuple[int | range, ...]] = {}
        for index, (name, (_, own_rows, own_columns)) in enumerate(stack.views.items()):
            module, (expert, part) = name.removesuffix(".weight"), divmod(index, parts)
            first = part * rank % width
            if gate_up != "shared" or part == 0:
                a[factor_name(module, "A")] = range(expert * width + first, expert * width + first + rank), own_columns
            b[factor_name(module, "B")] = own_rows, range(first * experts + expert, (first + rank) * experts, experts)
        # PEFT wraps the module once for each of its parameters, gate and up first.
        module = live.rpartition(".")[0]
        wrapper = PEFT_PREFIX + module + ".base_layer" * (live.endswith(GATE_UP) and f"{module}.down_proj" in ranks)
        yield Stacked(f"{wrapper}.lora_A.weight", (experts * width, columns), a)
        yield Stacked(f"{wrapper}.lora_B.weight", (rows, experts * width), b)
