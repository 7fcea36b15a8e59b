"""Moves values between the tokens of a pack and its sequences."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swift_megatron.utils.transfer import to_device


@dataclass(frozen=True)
class Sequences:
    """s sequences lying one after another in n tokens.

    Attributes:
        index: [n] the sequence of each token.
        lengths: [s] tokens in each, in float64.
    """

    index: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str = "cpu") -> "Sequences":
        counts = np.array(lengths, dtype=np.int64)
        index = np.repeat(np.arange(len(counts)), counts)
        return cls(to_device(index, device), to_device(counts, device, torch.float64))

    def sum(self, values: Tensor) -> Tensor:
        """[s] sums in float64: a log-ratio is a small difference of two long sums."""
        return self.lengths.new_zeros(len(self.lengths)).index_add(0, self.index, values.double())

    def mean(self, values: Tensor) -> Tensor:
        """[s] means, 0 for an empty sequence."""
        return self.sum(values) / self.lengths.clamp(min=1)

    def spread(self, values: Tensor) -> Tensor:
        """[n] each token's copy of its sequence's value."""
        return values[self.index]

    def positions(self) -> Tensor:
        """[n] how many tokens of its sequence come before each."""
        starts = self.lengths.cumsum(0) - self.lengths
        return torch.arange(len(self.index), device=self.index.device) - self.spread(starts)
