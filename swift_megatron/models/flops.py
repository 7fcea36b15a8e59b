"""The arithmetic that a forward pass cannot avoid."""

import math
from collections.abc import Sequence

from swift_megatron.models.spec import ModelSpec
from swift_megatron.models.vision.spec import VISUAL

# Dense bf16 FLOP/s from NVIDIA's data sheets. The first name that a card's own name contains applies.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H800": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "A800": 312e12,
    "L40S": 362e12,
}


def peak_flops(card: str) -> float | None:
    return next((flops for name, flops in _PEAK_FLOPS.items() if name in card), None)


def forward_flops(architecture: ModelSpec, segments: Sequence[tuple[int, int]], scored: int) -> float:
    """Two operations for each multiply-add of the matmuls.

    Args:
        segments: For each run of tokens read, its length and the length of the prefix that it also attends to.
        scored: Tokens that pass the head.
    """
    per_token, per_pair = architecture.layer_flops
    tokens = sum(length for length, _ in segments)
    attention = sum(
        flops * (_key_pairs(prefix + length, window) - _key_pairs(prefix, window))
        for window, flops in per_pair.items()
        for length, prefix in segments
    )
    head = architecture.hidden_size * (
        architecture.vocab_size if architecture.head == "vocabulary" else architecture.num_labels
    )
    heads = 1 + (architecture.mtp.depths if architecture.mtp else 0)
    return per_token * tokens + attention + 2 * head * scored * heads


def backward_passes(architecture: ModelSpec, frozen: frozenset[str]) -> float:
    """What a full training's backward pass costs in forward passes, judged by the text model's matrices.

    A matrix takes one for its own gradient if it is trained, and one for its input's if anything before it is.
    """
    forward, backward, reached = 0, 0, False
    for each in (each for each in architecture.weights() if not each.buffer):
        shapes = each.shapes_of(0)
        trained = not frozen.issuperset(shapes)
        if each.kind in ("head", "linear", "router", "expert", "gate") and not each.path.startswith(VISUAL):
            uses = architecture.experts.top_k if each.experts and architecture.experts else 1
            elements = uses * sum(math.prod(shape) for shape in shapes.values() if len(shape) > 1)
            forward, backward = forward + elements, backward + elements * (trained + reached)
        reached |= trained
    return backward / forward


def _key_pairs(tokens: int, window: int | None) -> int:
    """Of a query and a key that it sees, in a sequence's first tokens."""
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) // 2 + (tokens - seen) * seen
