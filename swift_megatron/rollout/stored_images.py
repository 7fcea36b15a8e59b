"""The images of unfinished rollouts as a checkpoint holds them: a file by its path, and any other by its bytes."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from swift_megatron.errors import CheckpointError
from swift_megatron.types import Image

IMAGES_FORMAT = 1


def images_to_json(images: Sequence[Sequence[Image]]) -> dict[str, Any]:
    """Of several episodes. What they share is stored once."""
    places = {image: place for place, image in enumerate(dict.fromkeys(each for own in images for each in own))}
    return {
        "format": IMAGES_FORMAT,
        "images": list(map(_to_json, places)),
        "episodes": [[places[each] for each in own] for own in images],
    }


def images_from_json(stored: Mapping[str, Any]) -> list[tuple[Image, ...]]:
    if stored["format"] != IMAGES_FORMAT:
        raise CheckpointError(
            f"The images of the checkpoint's rollouts have format {stored['format']}, and this release reads format "
            f"{IMAGES_FORMAT}. Upgrade swift_megatron."
        )
    images = list(map(_from_json, stored["images"]))
    return [tuple(images[place] for place in own) for own in stored["episodes"]]


def _to_json(image: Image) -> dict[str, Any]:
    source = image.source
    where = {"path": source} if isinstance(source, str) else {"bytes": base64.b64encode(source).decode()}
    return {"digest": image.digest.hex(), "length": image.length, "grid": list(image.grid), **where}


def _from_json(stored: Mapping[str, Any]) -> Image:
    source = stored["path"] if "path" in stored else base64.b64decode(stored["bytes"])
    return Image(bytes.fromhex(stored["digest"]), stored["length"], tuple(stored["grid"]), source)
