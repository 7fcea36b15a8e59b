"""Qwen's rope over three axes: time, an image's rows and its columns. Text has the same position on all three."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from swift_megatron.types import Image, Tokens, locate_images

if TYPE_CHECKING:
    from swift_megatron.ops.packing import Segment

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class MultimodalRope:
    """Only the rope reads these positions. Windows, caches and recurrent layers go by the order of the tokens.

    Attributes:
        axes: For each pair of turned channels, the axis whose position turns it.
        merge_size: The patches along each side of a token.
    """

    axes: tuple[int, ...]
    merge_size: int

    @classmethod
    def sectioned(cls, sections: Sequence[int], merge_size: int) -> "MultimodalRope":
        """Each axis has a run of pairs."""
        return cls(tuple(index % 3 for index, count in enumerate(sections) for _ in range(count)), merge_size)

    @classmethod
    def interleaved(cls, sections: Sequence[int], pairs: int, merge_size: int) -> "MultimodalRope":
        """The axes take turns, and time gets the turns of an axis that has had its share."""
        return cls(tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)), merge_size)

    def positions(self, tokens: Tokens, images: Sequence[Image]) -> Positions:
        """[3, tokens] of a sequence from its start."""
        return self._with_next(tokens, images)[:, :-1]

    def offset(self, tokens: Tokens, images: Sequence[Image]) -> int:
        """What text behind these tokens adds to its index to get its position."""
        return int(self._with_next(tokens, images)[0, -1]) - len(tokens)

    def of_pack(self, runs: Sequence[Tokens], segments: Sequence["Segment"], images: Sequence[Image]) -> Positions:
        """[3, tokens] of a whole pack, in which each segment goes on from its prefix."""
        found: list[Positions] = []
        for tokens, segment in zip(runs, segments, strict=True):
            first = 0 if segment.prefix is None else found[segment.prefix][0, -1]
            found.append(first + self._with_next(tokens, images))
        return np.concatenate([each[:, :-1] for each in found], axis=1)

    def _with_next(self, tokens: Tokens, images: Sequence[Image]) -> Positions:
        """[3, tokens + 1]. An image's tokens all count from its corner, and it takes the room of its longer side."""
        steps = np.ones(len(tokens) + 1, np.int64)
        within = np.zeros((3, len(steps)), np.int64)
        steps[0] = 0
        for image, places in locate_images(tokens, images):
            rows, columns = (side // self.merge_size for side in image.grid[-2:])
            within[1:, places] = np.divmod(np.arange(len(places)), columns)
            steps[places + 1] = 0
            steps[places[-1] + 1] = max(rows, columns)
        return steps.cumsum() + within
