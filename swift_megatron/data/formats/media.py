"""Images in turns. A turn's text holds a mark where each image stands, until the text is tokenised."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from swift_megatron.types import Image

# What ms-swift's rows write where an image stands.
TAG = "<image>"
# Marks are letters and digits, which no template trims or escapes. This one is for an image that is not read yet.
SLOT = "zq7f3a9c1ix"
MARKS = re.compile("(zq7f3a9c1i[0-9a-f]{48}x)")
IMAGE_PARTS = ("image", "image_url", "input_image")
# `source` is Anthropic's key and `data` is MCP's.
SOURCE_KEYS = ("image", "image_url", "url", "path", "base64", "bytes", "source", "data")
OTHER_MEDIA = {
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}


def mark_of(image: Image) -> str:
    return f"zq7f3a9c1i{image.digest.hex()}x"


def by_mark(images: Iterable[Image]) -> dict[str, Image]:
    return {mark_of(image): image for image in images}


def as_parts(text: str, images: Mapping[str, Image] | None = None) -> list[dict[str, Any]]:
    """transformers' content parts. With `images`, an image's part names its file."""
    parts: list[dict[str, Any]] = []
    for place, piece in enumerate(MARKS.split(text)):
        if place % 2 and images is None:
            parts.append({"type": "image"})
        elif images and piece in images:
            parts.append({"type": "image", "image": images[piece].source})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts
