"""What a sampler stores for an attention layer."""

from typing import NamedTuple


class KVSpec(NamedTuple):
    """The keys and values that a sampler stores for each token, over all TP ranks.

    Attributes:
        value_dim: The width of a value, if it is not `head_dim`.
        window: The layer's sliding window. No more tokens than this are kept of a prompt, or of a completion.
    """

    heads: int
    head_dim: int
    value_dim: int | None = None
    window: int | None = None

    @property
    def widths(self) -> tuple[int, int]:
        """Of a key and of a value."""
        return self.head_dim, self.value_dim or self.head_dim

    def local_heads(self, tp: int) -> int:
        """With fewer heads than ranks, each rank keeps a copy of one."""
        return max(1, self.heads // tp)

    def kept(self, tokens: int) -> int:
        return min(tokens, self.window or tokens)

    def elements(self, tokens: int, tp: int) -> int:
        """The numbers that one TP rank stores for a prompt or a completion of this length."""
        return self.local_heads(tp) * self.kept(tokens) * sum(self.widths)
