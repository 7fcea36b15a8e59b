"""Pillow images for users' code, which mostly never looks at them."""

from collections.abc import Callable
from typing import Any

from PIL import Image


class LazyPicture(Image.Image):
    """It is decoded when anything is first asked of it, and is a plain image from then on."""

    def __init__(self, decode: Callable[[], Image.Image]) -> None:
        self._decode = decode

    def __getattr__(self, name: str) -> Any:
        self._become_plain()
        return getattr(self, name)

    def __eq__(self, other: object) -> bool:
        for each in (self, other):
            if isinstance(each, LazyPicture):
                each._become_plain()
        return Image.Image.__eq__(self, other)

    def _become_plain(self) -> None:
        self.__dict__ = vars(self._decode())
        self.__class__ = Image.Image  # type: ignore[assignment]
