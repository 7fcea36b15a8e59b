"""A model's way with images: what an image becomes among the tokens, and the pixels that its tower takes."""

import hashlib
import importlib
import importlib.util
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from swift_megatron.config import TrainConfig
from swift_megatron.data.formats.media import MARKS, SLOT, by_mark, mark_of
from swift_megatron.data.formats.turns import BadRow, Turn, Turns
from swift_megatron.data.images.ahead import PixelsAhead
from swift_megatron.data.images.families import FAMILIES, Family, Gemma3
from swift_megatron.data.images.limits import QWEN_VARIABLES, VIDEO_VARIABLES, Limits
from swift_megatron.data.images.sources import Stamp, locate, read_file, spill, stamp_of
from swift_megatron.errors import ConfigError, DataError, ModelError
from swift_megatron.types import Image, Tokens

_OWN_FILE, _COMBINED_FILE = _FILES = "preprocessor_config.json", "processor_config.json"
# Named here, so that an image's ids stay the same when transformers gains a setting.
_SETTINGS = ("size", "max_image_size", "do_image_splitting", "patch_size", "merge_size", "max_soft_tokens")
_SCALING = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_CONTENT_BYTES, _SETTINGS_BYTES = 16, 8
_MOST_REMEMBERED = 4096


class ImageProcessor:
    """Making one costs nothing, and needs no Pillow: transformers' image processor is loaded with the first image."""

    def __init__(self, config: TrainConfig, folder: Path, tokenizer: Any, family: Family) -> None:
        self.folder, self.family, self.limits = folder, family, Limits.of(config)
        self.fetches = config.fetch_image_urls
        vocabulary = tokenizer.backend_tokenizer
        self._ids = {token: vocabulary.token_to_id(token) for token in (family.placeholder, *family.frame)}
        self.placeholder_id: int = self._ids[family.placeholder]
        self.frame_ids = [self._ids[token] for token in family.frame]
        self._measured: dict[bytes, tuple[Image, str]] = {}

    def describe(
        self, given: Any, *, beside: Path | None = None, seen: dict[str, Stamp] | None = None, spills: bool = False
    ) -> Image:
        """Check an image in any of the forms that rows use. Raises BadRow with the cause.

        Args:
            beside: Another folder that a relative path may start from.
            seen: Gains the files that the result depends on.
            spills: Whether bytes are written to the cache, so that the result names a file.
        """
        self.require_usable()
        seen = {} if seen is None else seen
        source = locate(given, beside, seen, fetches=self.fetches)
        content = read_file(source) if isinstance(source, str) else source
        image, suffix = self._measure(content, _name(source))
        if spills and isinstance(source, bytes):
            source = spill(source, suffix)
            seen[source] = stamp_of(source)
        return replace(image, source=source)

    def marked(
        self, turns: Sequence[Turn], describe: Callable[[Any], Image] | None = None
    ) -> tuple[Turns, tuple[Image, ...]]:
        """The turns with each image part as a mark in their text, which a template renders, and those images."""
        marked, images = [], []
        for turn in turns:
            if turn.images:
                if any(each is None for each in turn.images) or turn.content.count(SLOT) != len(turn.images):
                    raise BadRow("an image part names no image")
                own = [each if isinstance(each, Image) else (describe or self.describe)(each) for each in turn.images]
                first, *pieces = turn.content.split(SLOT)
                content = first + "".join(mark_of(image) + piece for image, piece in zip(own, pieces, strict=True))
                turn = replace(turn, content=content, images=())
                images += own
            marked.append(turn)
        return tuple(marked), tuple(dict.fromkeys(images))

    def encode(self, text: str, images: Iterable[Image], encode: Callable[[str], Tokens]) -> Tokens:
        """The ids of a rendered text with marks. `encode` must give the placeholder's id for no text of a user's."""
        known = by_mark(images)
        runs = [run for mark in MARKS.findall(text) if mark in known for run in self.runs(known[mark])]
        if not runs:
            return encode(text)
        tokens = encode(MARKS.sub(lambda mark: self.text(known[mark[0]]) if mark[0] in known else mark[0], text))
        places = np.flatnonzero(tokens == self.placeholder_id)
        if len(places) != len(runs):
            raise BadRow("the text holds an image's placeholder", self.family.placeholder)
        first, *pieces = np.split(tokens, places)
        rest = (part for run, piece in zip(runs, pieces, strict=True) for part in (run, piece[1:]))
        return np.concatenate([first, *rest])

    def text(self, image: Image) -> str:
        """What stands for the image, with one placeholder for each of its `runs`."""
        return self.family.text(image.grid)

    def runs(self, image: Image) -> list[Tokens]:
        return np.split(image.ids, self.text(image).count(self.family.placeholder))

    def picture(self, image: Image) -> Any:
        """The Pillow image in RGB, as a viewer shows it."""
        self.require_usable()
        from swift_megatron.data.images.decoding import decode

        return decode(self.content(image), _name(image.source))

    def content(self, image: Image) -> bytes:
        """Its file, as it was when it was described."""
        try:
            content = read_file(image.source) if isinstance(image.source, str) else image.source
            if not image.digest.startswith(_digest(content)):
                raise BadRow("the image has changed")
            return content
        except BadRow as error:
            raise DataError(
                f"{_name(image.source)}: {error.reason} since the rows were prepared. "
                "Put the file back and resume, or start anew."
            ) from None

    def pixels(self, image: Image) -> dict[str, Any]:
        """The tensors that transformers' model takes for this one image, with their leading batch dimension."""
        return self._ahead.pixels(image)

    def __deepcopy__(self, memo: Any) -> "ImageProcessor":
        """A copy of a tokenizer keeps the same one, whose threads cannot be copied."""
        return self

    def prefetch(self, images: Iterable[Image]) -> None:
        """`pixels` will be asked for these next, in this order. A few of them are decoded ahead."""
        self._ahead.expect(images)

    @cached_property
    def _ahead(self) -> PixelsAhead:
        return PixelsAhead(self._pixels)

    def _pixels(self, image: Image) -> dict[str, Any]:
        output = self.transformers(self.picture(image), return_tensors="pt", **self.family.arguments)
        return {name: output[name] for name in self.family.inputs}

    def require_usable(self) -> None:
        """Raises what the first image would raise if Pillow, the processor's file or a limit is amiss."""
        _ = self.transformers

    @cached_property
    def transformers(self) -> Any:
        """transformers' image processor, within the limits."""
        return self._load(self.changed_settings) if self.changed_settings else self._unlimited

    @cached_property
    def changed_settings(self) -> dict[str, Any]:
        """What the limits change in the image processor's file."""
        return self.family.limited(self._unlimited, self.limits)

    def save_limits(self, folder: Path) -> None:
        """Write the limits into the copies of the processor's files in `folder`, so that it sees images as trained."""
        for name in _FILES if self.changed_settings else ():
            if (settings := _read_json(folder / name)) and (name == _OWN_FILE or "image_processor" in settings):
                settings.get("image_processor", settings).update(self.changed_settings)
                (folder / name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    @cached_property
    def chat_template(self) -> Any:
        """The template that transformers' processor takes in place of the tokenizer's, if the folder has one."""
        return _read_json(self.folder / "chat_template.json").get("chat_template")

    def cache_key(self) -> list[Any]:
        """All that decides what becomes of a row's images, apart from their files."""
        files = [_read_json(self.folder / name) for name in (*_FILES, "config.json")]
        variables = [self.limits.variables.get(name) for name in self.family.variables]
        return ["images, format 1", files, self.limits.max_pixels, variables, self.fetches]

    def warnings(self) -> list[str]:
        warnings = []
        for name in self.limits.variables:
            if name in VIDEO_VARIABLES:
                warnings.append(f"{name} has no effect, because video and audio are not supported.")
            elif name not in QWEN_VARIABLES:
                warnings.append(f"{name} has no effect, because the model's own processor decides.")
            elif name not in self.family.variables:
                warnings.append(f"{name} has no effect, because it is for Qwen's models. Use --max_pixels.")
        if self.limits.max_pixels and isinstance(self.family, Gemma3):
            warnings.append("--max_pixels has no effect, because Gemma 3 sees every image at one size.")
        return warnings

    @cached_property
    def _unlimited(self) -> Any:
        if importlib.util.find_spec("PIL") is None:
            raise ConfigError("Images need Pillow. Install it with: pip install 'swift-megatron[vision]'")
        if missing := [token for token, index in self._ids.items() if index is None]:
            raise ModelError(f"{self.folder}: the tokenizer lacks {missing[0]}. Give the model's own tokenizer files.")
        return self._load({})

    def _load(self, changes: dict[str, Any]) -> Any:
        settings = _read_json(self.folder / _COMBINED_FILE).get("image_processor") or _read_json(
            self.folder / _OWN_FILE
        )
        if not settings:
            raise ModelError(f"{self.folder}: images need the model's {_OWN_FILE}. Copy it into the folder.")
        module, name = self.family.processor
        kind = getattr(importlib.import_module(f"transformers.models.{module}"), name)
        try:
            return kind.from_dict(settings | changes)
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(f"{self.folder}: {_OWN_FILE} cannot be used ({error}). Copy the model's own.") from None

    @cached_property
    def _settings_digest(self) -> bytes:
        settings = self.transformers.to_dict()
        chosen = json.dumps([settings.get(name) for name in (*_SETTINGS, *_SCALING)], sort_keys=True)
        return hashlib.sha256(chosen.encode()).digest()[:_SETTINGS_BYTES]

    def _measure(self, content: bytes, name: str) -> tuple[Image, str]:
        """With the file's format. Many rows, and every turn of an episode, may show the same image."""
        from swift_megatron.data.images.decoding import inspect

        digest = _digest(content) + self._settings_digest
        if (measured := self._measured.get(digest)) is None:
            height, width, suffix = inspect(content, name)
            try:
                length, grid = self.family.measure(self.transformers, height, width)
            except (ValueError, ZeroDivisionError) as error:
                reason = "the model's processor refuses an image's shape"
                raise BadRow(reason, f"{name}, {width} x {height}, {error}") from None
            if len(self._measured) >= _MOST_REMEMBERED:
                self._measured.clear()
            measured = self._measured[digest] = Image(digest, length, grid), suffix
        return measured


def load_image_processor(config: TrainConfig, tokenizer: Any, folder: Path) -> ImageProcessor | None:
    """None unless the model in `folder` reads images."""
    model_config = _read_json(folder / "config.json")
    family = FAMILIES.get(str(model_config.get("model_type")))
    if family and model_config.get("vision_config") is not None and tokenizer.is_fast:
        return ImageProcessor(config, folder, tokenizer, family(model_config, tokenizer))
    return None


def attach_image_processor(config: TrainConfig, tokenizer: Any, folder: Path) -> ImageProcessor | None:
    """From now on, all that tokenises rows or episodes with this tokenizer reads their images."""
    tokenizer.attached_image_processor = load_image_processor(config, tokenizer, folder)
    return image_processor_of(tokenizer)


def image_processor_of(tokenizer: Any) -> ImageProcessor | None:
    return getattr(tokenizer, "attached_image_processor", None)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_CONTENT_BYTES]


def _name(source: str | bytes) -> str:
    return source if isinstance(source, str) else f"{len(source):,} bytes"


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(settings := json.loads(path.read_text(encoding="utf-8-sig")), dict):
            return settings
    return {}
