"""Pairs a row's images with their places in its turns, and reads them."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from swift_megatron.data.formats.columns import IMAGES, REJECTED_IMAGES, plain_name
from swift_megatron.data.formats.media import IMAGE_PARTS, SLOT, TAG
from swift_megatron.data.formats.rows import Row
from swift_megatron.data.formats.turns import BadRow, Turn, Turns
from swift_megatron.data.images.processor import ImageProcessor
from swift_megatron.data.images.sources import Stamp
from swift_megatron.types import Image

_GROUNDING_TAGS = ("<bbox>", "<ref-object>")


def with_images(row: Row, processor: ImageProcessor | None, file: str | None, seen: dict[str, Stamp]) -> Row:
    """The row with a mark in its text for each of its `images`. `seen` gains the files that were tried."""
    has_parts = any(turn.images for turn in chain(row.prompt, *row.completions))
    given = {name: _listed(value) for name, value in row.image_columns.items()}
    # The parser lets a prompt be empty beside a filled column, which may still list nothing, as "[]" does.
    is_blank = row.prompt and not any(turn.content.strip() for turn in row.prompt)
    if is_blank and any(row.image_columns.values()) and not any(given.values()):
        raise BadRow("the prompt is empty")
    if processor is None and (has_parts or any(given.values())):
        raise BadRow(
            "the row has images, and the model reads none; give a Qwen2.5-VL, Qwen3-VL, Qwen3.5, Gemma 3, Gemma 4 or "
            """SmolVLM model that has its tower, or set the images aside, as in --columns '{"images": "_"}'""",
            "image parts" if has_parts else f"column {next(name for name in given if given[name])}",
        )
    if processor is None or not (has_parts or given):
        return row
    describe = partial(processor.describe, beside=Path(file).parent if file else None, seen=seen, spills=True)
    own = next(filter(None, (given.get(name) for name in IMAGES)), [])
    sides: list[tuple[Turns, Turns]] = []
    images: list[Image] = []
    for index, completion in enumerate(row.completions or ((),)):
        listed = (given.get(REJECTED_IMAGES) or own) if index else own
        turns, found = processor.marked(_filled(row.prompt, completion, listed), describe)
        sides.append((turns[: len(row.prompt)], turns[len(row.prompt) :]))
        images += found
    if sides[1:] and sides[0] == sides[1] and given.get(REJECTED_IMAGES):
        raise BadRow("the chosen and rejected completions are the same, and so are their images")
    if not images:
        return row
    texts = (turn.content for turn in chain(row.prompt, *row.completions))
    if "objects" in (*row.unused, *row.columns) and any(tag in text for text in texts for tag in _GROUNDING_TAGS):
        raise BadRow("`objects` is not filled into <bbox> and <ref-object>; write the boxes into the text")
    return replace(
        row,
        shape=f"{row.shape} {'and' if ' with ' in row.shape else 'with'} images",
        prompt=sides[0][0],
        completions=tuple(completion for _, completion in sides[: len(row.completions)]),
        rejected_prompt=sides[1][0] if sides[1:] and sides[1][0] != sides[0][0] else None,
        images=tuple(dict.fromkeys(images)),
        columns={name: value for name, value in row.columns.items() if not _is_for_images(name, value, row)},
    )


def image_columns(row: Row, shown: list[Image]) -> dict[str, Any]:
    """What rewards receive of the images that a prompt shows: their paths."""
    paths = [image.source for image in shown]
    return {"images": paths} | ({"image": paths[0]} if "image" in row.image_columns and paths else {})


def mentions_images(row: dict[str, Any]) -> bool:
    """Whether a row that is not parsed yet seems to have an image. A tool's parameter of that name is none."""
    columns = (value for name, value in row.items() if plain_name(str(name)) in IMAGES)
    return any(map(_listed, columns)) or any(map(_has_image_part, row.values()))


def _has_image_part(turns: Any) -> bool:
    contents = (turn.get(key) for turn in _objects(turns) for key in ("content", "value"))
    return any(
        part["type"] in IMAGE_PARTS or _has_image_part(part) if part.get("type") else any(map(part.get, IMAGE_PARTS))
        for content in contents
        for part in _objects(content)
    )


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _is_for_images(name: str, value: Any, row: Row) -> bool:
    """Also the column that `--columns` renamed to `images`, unless that is a path or a list of them."""
    if plain_name(name) in (*IMAGES, REJECTED_IMAGES):
        return True
    is_renamed = any(value is each for each in row.image_columns.values())
    return is_renamed and not all(isinstance(each, str) and len(each) < 4096 for each in _listed(value))


def _listed(value: Any) -> list[Any]:
    """A table holds a list as a string, of JSON or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        parsers: tuple[Callable[[str], Any], ...] = (json.loads, _printed_list)
        for parse in parsers:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value.strip())
                break
    listed = value if isinstance(value, list | tuple) else [value]
    # pandas writes a gap as NaN, and Arrow as an object of nulls.
    return [each for each in listed if not (each in (None, "", {}) or (isinstance(each, float) and each != each))]


def _printed_list(text: str) -> Any:
    """NumPy prints no commas, and Python would join the strings."""
    return ast.literal_eval(text.replace("'\n '", "', '").replace("' '", "', '"))


def _filled(prompt: Turns, completion: Turns, listed: list[Any]) -> list[Turn]:
    """Each place for an image as a part that names it. A row with image parts may say `<image>` in its text."""
    turns = [*prompt, *completion]
    if prompt and any(turn.images and turn.role == "assistant" for turn in turns):
        raise BadRow("an assistant turn holds an image, which no model can write")
    if parts := [each for turn in turns for each in turn.images]:
        if listed and len(listed) == len(parts) and all(each is not None for each in parts):
            listed = []  # Some datasets name each image in both places.
    else:
        turns = [_with_tags_as_parts(turn) if turn.role != "assistant" or not prompt else turn for turn in turns]
    places = sum(each is None for turn in turns for each in turn.images)
    if listed and turns and not any(turn.images for turn in turns):
        # As in TRL and in ms-swift, images without any place open the question.
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
        places = len(listed)
        turns[first] = replace(turns[first], content=SLOT * places + turns[first].content, images=(None,) * places)
    if places != len(listed):
        raise BadRow(
            f"the count of images differs from that of {TAG} tags or empty image parts",
            f"{len(listed)} for {places}",
        )
    rest = iter(listed)
    return [replace(turn, images=tuple(next(rest) if each is None else each for each in turn.images)) for turn in turns]


def _with_tags_as_parts(turn: Turn) -> Turn:
    if not (count := turn.content.count(TAG)):
        return turn
    return replace(turn, content=turn.content.replace(TAG, SLOT), images=(None,) * count, is_json=False)
