"""Which of a pass's tokens belong to which images."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swift_megatron.models.vision.family import Located
from swift_megatron.ops.packing import Indices
from swift_megatron.types import Image, Tokens, locate_images


class PlacedSequence(NamedTuple):
    """A whole sequence, whose tokens from `first` on lie at `places` in a pack, as far as those go."""

    length: int
    images: Located
    places: Indices
    first: int = 0

    @classmethod
    def of(cls, tokens: Tokens, images: Sequence[Image], places: Indices, first: int = 0) -> "PlacedSequence":
        return cls(len(tokens), list(locate_images(tokens, images)), places, first)


@dataclass(frozen=True, eq=False)
class PlacedImages:
    """The `images` of a chunk's forward. All TP ranks have the same one.

    Attributes:
        sequences: Those of the pack, with images or without. Where they overlap, they agree.
        length: Of the whole pack, padding included.
        own: [t] place of each token that this rank reads, if CP cuts the pack. All CP ranks then run it together.
    """

    sequences: Sequence[PlacedSequence]
    length: int
    own: Indices | None = None

    @functools.cached_property
    def images(self) -> list[Image]:
        """Each that has a token in the pack, once."""
        return list(
            dict.fromkeys(
                image
                for each in self.sequences
                for image, places in each.images
                if places[-1] >= each.first and places[0] < each.first + len(each.places)
            )
        )

    @functools.cached_property
    def feature_rows(self) -> Indices:
        """[t] row of each token among the features of all `images`, and -1 for text."""
        starts = dict(zip(self.images, np.cumsum([0, *(image.length for image in self.images)]), strict=False))

        def rows(length: int, images: Located) -> Indices:
            found = np.full(length, -1)
            for image, places in images:
                found[places] = starts.get(image, 0) + np.arange(len(places))
            return found

        return self.of_own_tokens(rows, fill=-1)

    def of_all_tokens(self, of_sequence: Callable[[int, Located], Any], fill: int = 0) -> NDArray[Any]:
        """[..., length] from the [..., n] integers of each sequence, such as its positions. Padding gets `fill`."""
        values = [of_sequence(each.length, each.images) for each in self.sequences]
        whole = np.full((*values[0].shape[:-1], self.length), fill, np.int64)
        for each, own in zip(self.sequences, values, strict=True):
            whole[..., each.places] = own[..., each.first : each.first + len(each.places)]
        return whole

    def of_own_tokens(self, of_sequence: Callable[[int, Located], Any], fill: int = 0) -> NDArray[Any]:
        """[..., t] the same for the tokens that this rank reads."""
        whole = self.of_all_tokens(of_sequence, fill)
        return whole if self.own is None else whole[..., self.own]
