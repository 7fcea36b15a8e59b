"""What the images of prompts add to a prefill, and to the decode steps after it."""

from collections.abc import Sequence

import numpy as np

from swift_megatron.models.spec import ModelSpec
from swift_megatron.models.vision.placed import PlacedImages, PlacedSequence
from swift_megatron.rollout.engines.built_in.scheduler import PartialCompletion, PromptEnd


def placed_images(architecture: ModelSpec, prompts: Sequence[PromptEnd], padding: int) -> PlacedImages | None:
    """For a pass over the ends of `prompts`. An image before those is not encoded, but it may move their positions."""
    if not any(each.images for each in prompts):
        return None
    if architecture.vision is None:
        raise ValueError("A prompt has images, but the model that is to sample from it was loaded without its tower.")
    sequences, length = [], 0
    for tokens, images, start in prompts:
        sequences.append(PlacedSequence.of(tokens, images, length + np.arange(len(tokens) - start), start))
        length += len(tokens) - start
    return PlacedImages(sequences, length + padding)


def rope_shift(architecture: ModelSpec, completion: PartialCompletion) -> int:
    """What each sampled token adds to its index to get its rotary position."""
    if not (completion.images and architecture.vision and (mrope := architecture.vision.family.mrope)):
        return 0
    return mrope.offset(completion.text(), completion.images)
