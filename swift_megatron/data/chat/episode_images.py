"""The images of one episode. While it is played, a message's text holds a mark where each of them stands."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from swift_megatron.data.chat.template import Message
from swift_megatron.data.formats.media import IMAGE_PARTS, MARKS, OTHER_MEDIA, SOURCE_KEYS, as_parts, by_mark, mark_of
from swift_megatron.data.formats.turns import BadRow, Turn, parse_turns, shown
from swift_megatron.data.images.processor import ImageProcessor
from swift_megatron.data.images.sources import BASE64_IMAGE, read_file
from swift_megatron.types import Image

_SIGNATURES = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")


class BadImage(ValueError):
    """An image that came during an episode cannot be shown to the model."""


class EpisodeImages:
    """A model can make a tool or an agent repeat any name. So no URL is fetched, and no file is read unless it is one
    of the row's, lies in the `allowed` folder, or comes as a `Path`, which only code can make. `blind` names a model
    of the run that could not read an image.

    Attributes:
        known: By mark.
    """

    def __init__(
        self, processor: ImageProcessor | None, of_row: Sequence[Image], allowed: str | None, blind: str | None = None
    ) -> None:
        self._blind = blind or (None if processor else "The model")
        self.known, self._processor, self._of_row = by_mark(of_row), processor, tuple(of_row)
        self._allowed = Path(allowed).expanduser().resolve() if allowed else None

    @property
    def added(self) -> tuple[Image, ...]:
        return tuple(self.known.values())[len(self._of_row) :]

    def read(self, given: Any) -> Image:
        """Raises `BadImage` with the cause."""
        processor = self._require_sight()
        try:
            source = self._source(given)
            image = source if isinstance(source, Image) else processor.describe(source)
        except BadRow as error:
            raise _bad_image(error) from None
        return self.known.setdefault(mark_of(image), image)

    def marked(self, turns: Sequence[Turn], read: Callable[[Any], Image] | None = None) -> list[Turn]:
        if not any(turn.images for turn in turns):
            return list(turns)
        processor = self._require_sight()
        if any(turn.images and turn.role == "assistant" for turn in turns):
            raise BadImage("An assistant's message holds an image, which no model can write.")
        try:
            return list(processor.marked(turns, read or self.read)[0])
        except BadRow as error:
            raise _bad_image(error) from None

    def text_of(self, result: Any, read: Callable[[Any], Image] | None = None) -> str | None:
        """What a tool or an environment gave, with marks; None if it holds no image."""
        if isinstance(result, Mapping) and _holds_pictures(result):
            pictures = [each for value in result.values() for each in _listed(value) if _is_picture(each)]
            rest = {key: value for key, value in result.items() if not any(map(_is_picture, _listed(value)))}
            result = [*pictures, *([str(rest["text"] if list(rest) == ["text"] else rest)] if rest else [])]
        parts = list(map(_as_part, _listed(result)))
        kinds = [each.get("type") if isinstance(each, dict) else None for each in parts]
        for part, kind in zip(parts, kinds, strict=True):
            if isinstance(kind, str) and kind in OTHER_MEDIA and kind in part:
                raise BadImage(f"It gave {OTHER_MEDIA[kind]}, and only text and images are supported.")
        if not any(kind in IMAGE_PARTS for kind in kinds):
            return None
        (turn,) = parse_turns({"role": "tool", "content": parts}, "result")
        if not turn.images and any(map(_is_picture, _listed(result))):
            raise BadImage("Beside an image there may be only strings and content parts.")
        return self.marked([turn], read)[0].content if turn.images else None

    def with_sources(self, text: str) -> str | list[dict[str, Any]]:
        """Content for users' code to read and hand back."""
        return as_parts(text, self.known) if self._shows_any(text) else text

    def for_transcript(self, message: Message) -> Message:
        """With content parts, which name one of the row's images by its path and any other by its digest."""
        if not isinstance(text := message.get("content"), str) or not self._shows_any(text):
            return message
        return message | {"content": [self._part(piece) for piece in MARKS.split(text) if piece]}

    def _require_sight(self) -> ImageProcessor:
        if self._blind or self._processor is None:
            raise BadImage(f"{self._blind} reads no images, so only text is supported.")
        return self._processor

    def _part(self, piece: str) -> dict[str, Any]:
        if (image := self.known.get(piece)) is None:
            return {"type": "text", "text": piece}
        return {"type": "image"} | (
            {"image": image.source} if image in self._of_row else {"digest": image.digest.hex()}
        )

    def _shows_any(self, text: str) -> bool:
        return bool(self.known) and any(mark in self.known for mark in MARKS.findall(text))

    def _source(self, given: Any) -> Any:
        """Never a name: a file is read now, since the next turn may write over it."""
        while isinstance(given, Mapping):
            key = next((key for key in ("bytes", *SOURCE_KEYS) if given.get(key) not in (None, "", b"")), None)
            if key is None:
                raise BadRow("an image has neither `bytes` nor a `path`", shown(list(given)))
            if key in ("bytes", "base64", "data") and isinstance(given[key], str):
                return {"base64": given[key].rpartition(",")[2]}
            given = given[key]
        if isinstance(given, os.PathLike):
            return _content(Path(given))
        if not isinstance(given, str):
            return given
        if own := next((each for each in self._of_row if each.source == given), None):
            return own
        if given.startswith("data:") or BASE64_IMAGE.fullmatch(given):
            return {"base64": given.rpartition(",")[2]}
        if given.lower().startswith(("http://", "https://")):
            raise BadRow("no URL is fetched during an episode; give the image's bytes or a data URL", shown(given))
        if self._allowed and "\0" not in given:
            path = Path(os.path.realpath(given.removeprefix("file://")))
            if path.is_relative_to(self._allowed):
                return _content(path)
        raise BadRow("a file is read only if it lies in --allowed_local_media_path", shown(given))


def _bad_image(error: BadRow) -> BadImage:
    return BadImage(f"An image cannot be used: {error.reason}{f' ({error.detail})' * bool(error.detail)}.")


def _content(path: Path) -> bytes:
    if not os.path.isfile(path):
        raise BadRow("an image's file is missing", shown(str(path)))
    return read_file(str(path))


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_picture(value: Any) -> bool:
    if isinstance(value, bytes | bytearray):
        return value.startswith(_SIGNATURES) or value[8:12] in (b"WEBP", b"avif")
    return any(kind.__module__ == "PIL.Image" and kind.__name__ == "Image" for kind in type(value).__mro__)


def _holds_pictures(result: Mapping[Any, Any]) -> bool:
    """As in {"text": ..., "images": [...]}, which is no content part."""
    is_part = result.get("type") in IMAGE_PARTS
    return not is_part and any(_is_picture(each) for value in result.values() for each in _listed(value))


def _as_part(value: Any) -> Any:
    if isinstance(value, str):
        return {"type": "text", "text": value}
    return {"type": "image", "image": value} if _is_picture(value) else value
