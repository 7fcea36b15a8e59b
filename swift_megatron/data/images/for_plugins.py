"""A conversation's images in the forms that plugins expect: TRL's Pillow images, and ms-swift's tags and list."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from swift_megatron.data.formats.media import TAG
from swift_megatron.data.images.processor import ImageProcessor
from swift_megatron.types import Image

Messages = list[dict[str, Any]]


def image_of_part(part: Any, images: Sequence[Image]) -> Image | None:
    """A row's messages name an image by its path, and a transcript names those that came later by their digest."""
    if not isinstance(part, dict) or part.get("type") != "image":
        return None
    fitting = (each for each in images if part.get("image") == each.source or part.get("digest") == each.digest.hex())
    return next(fitting, None)


def with_images_as_text(
    messages: Messages, images: Sequence[Image], text_of: Callable[[Image], str] = lambda _: TAG
) -> tuple[Messages, list[Image]]:
    """The messages with a string wherever they show an image, and those images in order."""
    shown: list[Image] = []

    def joined(parts: Any) -> Any:
        found = [image_of_part(each, images) for each in parts] if isinstance(parts, list) else []
        if not any(found):
            return parts
        shown.extend(filter(None, found))
        return "".join(
            text_of(image) if image else part.get("text", "") for part, image in zip(parts, found, strict=True)
        )

    return [each | {"content": joined(each["content"])} if "content" in each else each for each in messages], shown


def as_in_swift(row: dict[str, Any], images: Sequence[Image]) -> dict[str, Any]:
    """`images` are those of the row's `messages`."""
    row = dict(row)
    for name in (name for name in ("prompt", "messages") if isinstance(row.get(name), list)):
        row[name], shown = with_images_as_text(row[name], images)
        row["images"] = [
            {"bytes": None, "path": each.source}
            if isinstance(each.source, str)
            else {"bytes": each.source, "path": None}
            for each in shown
        ]
    return row


def as_in_trl(row: dict[str, Any], images: Sequence[Image], processor: ImageProcessor) -> dict[str, Any]:
    """The columns `images` and `image`, and the image parts of all conversations, hold Pillow images."""
    from swift_megatron.data.images.lazy import LazyPicture

    def picture(part: Any) -> Any:
        image = image_of_part(part, images)
        return None if image is None else LazyPicture(partial(processor.picture, image))

    def shown(message: Any) -> Any:
        if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
            return message
        pairs = zip(parts, map(picture, parts), strict=True)
        return message | {"content": [part if own is None else {"type": "image", "image": own} for part, own in pairs]}

    row = dict(row)
    for name in ("prompt", "prompts", "messages", "completions"):
        if isinstance(row.get(name), list):
            row[name] = list(map(shown, row[name]))
    if row.get("images"):
        row["images"] = [picture({"type": "image", "image": path}) for path in row["images"]]
        row |= {"image": row["images"][0]} if "image" in row else {}
    return row
