"""Tools and rewards that deal in images."""

import numpy as np
from PIL import Image

from tests.trainers.online.rewards import low_share  # noqa: F401


def picture(seed, size=(40, 24)):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (5, 5, 3), np.uint8)).resize(size)


def look(at: int):
    """Takes a picture.

    Args:
        at: Where.
    """
    return [{"type": "image", "image": picture(at)}, {"type": "text", "text": "Here."}]


def brightness(completions, **_):
    """Of what the tool showed, so that a resumed run must have kept the pictures for its rewards."""
    parts = (
        [part for each in own if isinstance(each["content"], list) for part in each["content"]] for own in completions
    )
    return [sum(np.mean(part["image"]) for part in own if part["type"] == "image") / 100 for own in parts]
