"""Small copies of images, which `completions.jsonl` holds so that a report needs none of their files."""

import base64
import io
import re
from typing import Any

# Of one completion.
MAX_THUMBNAILS = 4
_EDGE = 128
_JPEG = re.compile(r"/9j/[A-Za-z0-9+/]{1,40000}={0,2}")


def thumbnail(picture: Any) -> str:
    """A Pillow image in RGB, as a JPEG in base64 without its metadata."""
    small, file = picture.copy(), io.BytesIO()
    small.thumbnail((_EDGE, _EDGE))
    small.info.clear()
    small.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()


def is_thumbnail(value: Any) -> bool:
    return isinstance(value, str) and _JPEG.fullmatch(value) is not None
