"""The arithmetic that a forward pass cannot avoid."""

from collections.abc import Sequence

from swift_megatron.models.architecture import Architecture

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


def forward_flops(architecture: Architecture, segments: Sequence[tuple[int, int]], scored: int) -> float:
    """Two operations for each multiply-add of the matrix products.

    Args:
        segments: For each run of tokens read, its length and the length of the prefix that it also attends to.
        scored: Tokens that pass the head.
    """
    a = architecture
    weights = a.num_layers * a.hidden_size * a.head_dim * 2 * (a.num_attention_heads + a.num_query_groups)
    for layer in range(a.num_layers):
        if a.experts and a.is_sparse(layer):
            weights += a.hidden_size * (
                3 * (a.experts.top_k * a.experts.width + a.experts.shared_width) + a.experts.count
            )
        else:
            weights += 3 * a.hidden_size * a.ffn_hidden_size
    tokens = sum(length for length, _ in segments)
    key_pairs = sum(length * (prefix + (length + 1) / 2) for length, prefix in segments)
    head = a.hidden_size * (a.vocab_size if a.head == "vocabulary" else 1)
    return 2 * (weights * tokens + 2 * a.num_layers * a.num_attention_heads * a.head_dim * key_pairs + head * scored)
