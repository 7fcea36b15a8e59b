"""What a sampler stores for an attention layer."""

from typing import NamedTuple


class KVSpec(NamedTuple):
    """The keys, and likewise the values, that a sampler stores for each token, over all TP ranks."""

    heads: int
    head_dim: int
