"""ms-swift's form of images: `<image>` tags in a request's messages, and its list `images`."""

from collections.abc import Sequence
from typing import Any

from swift_megatron.data.chat.episode_images import EpisodeImages
from swift_megatron.data.formats.media import TAG, mark_of
from swift_megatron.envs.swift.protocol import Messages
from swift_megatron.types import Image


class RequestImages:
    """A scheduler hands over all images again for each turn. One that is still in its place is not read again."""

    def __init__(self, images: EpisodeImages) -> None:
        self._images = images
        self._read: dict[tuple[int, int], tuple[Any, Image]] = {}
        self._listed: list[Image] = []

    def take(self, listed: Sequence[Any]) -> None:
        """The `images` of the latest request."""
        self._listed = [self._once(-1 - place, each) for place, each in enumerate(listed)]

    def mark(self, messages: Messages) -> None:
        """Put marks in the place of image parts and tags. As in ms-swift, images without a tag open the question."""
        waiting = list(map(mark_of, self._listed))
        for place, message in enumerate(messages):
            if message["role"] == "assistant":
                continue
            if isinstance(content := message.get("content"), list):
                content = self._from_parts(place, content)
            while isinstance(content, str) and waiting and TAG in content:
                content = content.replace(TAG, waiting.pop(0), 1)
            if content is not None:
                message["content"] = content
        if waiting := [mark for mark in waiting if not any(mark in str(each.get("content")) for each in messages)]:
            first = next((each for each in messages if each["role"] == "user"), messages[0])
            content, marks = first["content"], "".join(waiting)
            first["content"] = (
                [{"type": "text", "text": marks}, *content] if isinstance(content, list) else marks + content
            )

    def _from_parts(self, place: int, parts: list[Any]) -> Any:
        # A part that names no image stands for one of `images`.
        tagged = [{"type": "text", "text": TAG} if each == {"type": "image"} else each for each in parts]
        text = self._images.text_of(tagged, lambda part: self._once(place, next(iter(part.values())), part))
        if text is None and tagged != parts:
            return "".join(each["text"] for each in tagged)
        return parts if text is None else text

    def _once(self, place: int, given: Any, part: Any = None) -> Image:
        if (key := (place, id(given))) not in self._read:
            # Holding the object keeps its id from being used again.
            self._read[key] = given, self._images.read(part or given)
        return self._read[key][1]
