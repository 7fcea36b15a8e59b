"""Decodes images on other threads before they are needed, and holds only a few."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from swift_megatron.types import Image


class PixelsAhead:
    """`decode` behind a queue, of which at most the first `window` images are decoded or held."""

    def __init__(self, decode: Callable[[Image], dict[str, Any]], window: int = 8, threads: int = 2) -> None:
        self._decode, self._window = decode, window
        self._pool = ThreadPoolExecutor(threads, "images")
        self._waiting: dict[Image, None] = {}
        self._started: dict[Image, Future[dict[str, Any]]] = {}
        self._lock = threading.Lock()

    def expect(self, images: Iterable[Image]) -> None:
        """These will be asked for next, in this order. They take the place of those that were expected before."""
        expected = dict.fromkeys(images)
        with self._lock:
            for image in self._started.keys() - expected.keys():
                self._started.pop(image).cancel()
            self._waiting = {image: None for image in expected if image not in self._started}
            self._fill()

    def pixels(self, image: Image) -> dict[str, Any]:
        """An image that was not expected, or is asked for again, is decoded now."""
        with self._lock:
            started = self._started.pop(image, None)
            self._waiting.pop(image, None)
            self._fill()
        return started.result() if started else self._decode(image)

    def _fill(self) -> None:
        while self._waiting and len(self._started) < self._window:
            image = next(iter(self._waiting))
            del self._waiting[image]
            self._started[image] = self._pool.submit(self._decode, image)
