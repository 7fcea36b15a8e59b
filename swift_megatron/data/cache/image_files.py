"""The image files behind a folder of prepared data, which is prepared again when one changes, appears or goes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from swift_megatron.data.images.sources import ROOT_VARIABLE, Stamp, stamp_of

LISTING_FILE = "image-files-v1.jsonl"
_SHOWN = "has-images"


def note_image_files(folder: Path, files: Mapping[str, Stamp], *, kept: bool) -> None:
    """`kept` says that their row gave a sample with images."""
    if kept:
        (folder / _SHOWN).touch()
    with (folder / LISTING_FILE).open("a", encoding="utf-8") as listing:
        lines = [*([] if listing.tell() else [_starting_points()]), *files.items()]
        listing.writelines(json.dumps(line) + "\n" for line in lines)


def has_images(folder: Path) -> bool:
    return (folder / _SHOWN).exists()


def image_files_are_unchanged(folder: Path) -> bool:
    if not (folder / LISTING_FILE).exists():
        return True
    with (folder / LISTING_FILE).open(encoding="utf-8") as listing:
        lines = map(json.loads, listing)
        return next(lines) == _starting_points() and all(
            stamp_of(path) == (stamp and tuple(stamp)) for path, stamp in lines
        )


def _starting_points() -> list[str | None]:
    """Of relative paths."""
    return [os.getcwd(), os.environ.get(ROOT_VARIABLE)]
