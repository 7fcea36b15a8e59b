"""Qwen's rope over three axes: time, an image's rows and its columns. Text has the same position on all three."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_megatron.types import Image, Tokens, locate_images


@dataclass(frozen=True)
class MultimodalRope:
    """Only the rope reads these positions. Windows, caches and recurrent layers go by the order of the tokens.

    Attributes:
        sections: How many pairs of channels each axis turns.
        interleaved: Whether the axes take turns, with time in the place of one that has had its share.
        merge_size: The patches along each side of a token.
    """

    sections: tuple[int, ...]
    interleaved: bool
    merge_size: int

    def axes(self, pairs: int) -> list[int]:
        """For each pair of turned channels, the axis whose position turns it."""
        if self.interleaved:
            return [pair % 3 if pair // 3 < self.sections[pair % 3] else 0 for pair in range(pairs)]
        return [index % 3 for index, count in enumerate(self.sections) for _ in range(count)]

    def positions(self, length: int, images: Iterable[tuple[Image, NDArray[Any]]], behind: int = 0) -> NDArray[Any]:
        """[3, length] of a whole sequence. An image counts from its corner, and takes the room of its longer side.

        Args:
            images: Each with the places of its ids.
            behind: Each token gets the position of the one that is this many before it.
        """
        steps, within = np.ones(length + 1, np.int64), np.zeros((3, length), np.int64)
        steps[0] = 0
        for image, places in images:
            rows, columns = (side // self.merge_size for side in image.grid[-2:])
            within[1:, places] = np.divmod(np.arange(len(places)), columns)
            steps[places + 1] = 0
            steps[places[-1] + 1] = max(rows, columns)
        return (steps[:-1].cumsum() + within)[:, np.maximum(np.arange(length) - behind, 0)]

    def offset(self, tokens: Tokens, images: Sequence[Image]) -> int:
        """What text behind these tokens adds to its index to get its position."""
        return int(self.positions(len(tokens) + 1, locate_images(tokens, images))[0, -1]) - len(tokens)
