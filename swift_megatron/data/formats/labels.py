"""Rows for a classifier: a text or a chat, and the `label` that it should get."""

import json
import re
from collections.abc import Mapping
from typing import Any

from swift_megatron.data.formats import columns
from swift_megatron.data.formats.rows import Row, RowParser
from swift_megatron.data.formats.turns import BadRow, MisfitRow, Turn, Turns, as_boolean, parse_text, shown
from swift_megatron.types import TARGET, Labels

_TEXT = (("text",), ("sentence", "content"))
# Datasets give these to rows that nobody labelled.
_UNLABELLED = (-1, -100)
_MISSING = ("nan", "na", "n/a", "#n/a", "<na>", "null")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")


class LabelledTextParser(RowParser):
    """A chat is the row's prompt, and a plain text its one completion. The target is the column `TARGET`."""

    def __init__(self, raw: Any, renames: Mapping[str, str], labels: Labels) -> None:
        super().__init__(raw, "classified", renames)
        self.labels = labels

    def parse(self) -> Row:
        self._refuse_media()
        shape, turns = self._turns()
        text = () if turns else self._text()
        name = self.find(("label",), ("labels",))
        # An empty list is a label: none of the classes applies.
        if name is None or not (self.filled(name) or self.values[name] == []):
            remedy = """if a column holds it, name it, as in --columns '{"stars": "label"}'"""
            raise BadRow(f"the row has no `label`; {remedy}", self.listing())
        self.read.add(name)
        return Row(
            shape=f"{shape if turns else 'plain text'} with a label",
            prompt=turns,
            completions=(text,) if text else (),
            train_history=False,
            label=None,
            margin=0.0,
            tools=self.tools() if turns else [],
            template_arguments=self.template_arguments() if turns else {},
            columns={TARGET: parse_target(self.values[name], self.labels)},
            image_columns=self._image_columns(),
            unused=self._unused(),
            notes=tuple(self.notes),
        )

    def _turns(self) -> tuple[str, Turns]:
        shape, turns, _ = self._context()
        if not turns:
            return shape, ()
        self._check_prompt(turns, ())
        if turns[-1].role != "assistant" and (name := self.find(*columns.RESPONSE)) and self.filled(name):
            completion = self._completion(name)
            turns = turns + completion if self._follows(turns, completion) else completion
        return shape, self._with_system(turns)

    def _text(self) -> Turns:
        if (name := self.find(*_TEXT)) is None:
            remedy = """name it, as in --columns '{"review": "text"}'"""
            raise BadRow(f"no column holds a text or messages; {remedy}", self.listing())
        if (text := self.take(name)) is None:
            raise BadRow("the text is empty")
        return (Turn("assistant", parse_text(text, name)),)


def parse_target(value: Any, labels: Labels) -> int | list[float]:
    """A class's index if single-label, and else one number for each label."""
    count, items = len(labels.names), _items(value, labels)
    if str(value).strip().lower() in _MISSING and str(value).strip() not in labels.indices:
        raise BadRow("the row has no label", shown(value))
    if labels.problem_type == "regression":
        if len(items) != count or not all(isinstance(item, int | float) and abs(item) < 1e30 for item in items):
            wanted = "one finite number, such as 0.5" if count == 1 else f"a list of {count} finite numbers"
            raise MisfitRow(
                f"a regression with --num_labels {count} needs a `label` that is {wanted}",
                shown(value),
                "Repair the row, or change --num_labels or --problem_type",
            )
        return [float(item) for item in items]
    if len(items) == 1 and items[0] in _UNLABELLED:
        raise BadRow("the row is marked as unlabelled", shown(value))
    if labels.problem_type == "multi_label_classification":
        return _multi_hot(items, value, labels)
    if len(items) != 1:
        remedy = "For rows with several labels or none, use --problem_type multi_label_classification"
        raise MisfitRow("`label` is not one class", shown(value), remedy)
    return _index(items[0], value, labels)


def _items(value: Any, labels: Labels) -> list[Any]:
    if isinstance(value, str) and value.strip() not in labels.indices:
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = _parts(value.strip(), labels)
    return [_typed(item, labels) for item in (value if isinstance(value, list) else [value])]


def _parts(cell: str, labels: Labels) -> list[str]:
    """A list as Python or NumPy print it, or with only separators."""
    inner = cell.strip("[]")
    if inner == cell and labels.problem_type == "regression":
        # 0,5 may be one number or two.
        return [cell]
    if (quoted := _QUOTED.findall(inner)) and not _QUOTED.sub("", inner).strip(", \n"):
        return [single or double for single, double in quoted]
    parts = re.split("[,;|]", inner)
    return [part for part in parts if part.strip()] if len(parts) > 1 else inner.split()


def _typed(item: Any, labels: Labels) -> Any:
    """A number is never a name, so that a table and a JSON file mean the same."""
    if not isinstance(item, str):
        return item
    for number in (int, float):
        try:
            return number(item.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            continue
    name = item.strip()
    return name if name in labels.indices or (truth := as_boolean(name)) is None else truth


def _index(item: Any, value: Any, labels: Labels) -> int:
    count = len(labels.names)
    if isinstance(item, str) and item in labels.indices:
        return labels.indices[item]
    if isinstance(item, int | float) and 0 <= item < count and item == int(item):
        return int(item)
    raise MisfitRow(
        f"`label` is not a class from 0 to {count - 1}, or a name from the model's id2label",
        shown(value),
        f"Number the classes from 0, or change --num_labels {count} or --problem_type",
    )


def _multi_hot(items: list[Any], value: Any, labels: Labels) -> list[float]:
    """ms-swift's rows list the classes that apply, and transformers' have a value for each class."""
    count = len(labels.names)
    if len(items) == count and all(isinstance(item, int | float) and 0 <= item <= 1 for item in items):
        could_list = all(type(item) is int for item in items) and sorted(items) == list(range(count))
        # With one label, a bare 0 or 1 says whether it applies.
        if could_list and (count > 1 or "[" in str(value)):
            raise MisfitRow(
                "`label` could list the classes that apply, or hold a value for each class",
                shown(value),
                f"Write a value for each class with a decimal point: {[1.0] * count} if all apply, or else "
                f"{[float(item) for item in items]}",
            )
        return [float(item) for item in items]
    chosen = {_index(item, value, labels) for item in items}
    if len(chosen) < len(items):
        remedy = f"List each class once, or give a value for each of the --num_labels {count} classes"
        raise MisfitRow("`label` repeats a class", shown(value), remedy)
    return [float(index in chosen) for index in range(count)]
