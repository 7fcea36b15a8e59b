"""Pieces of HTML that the report's sections share."""

import math
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from swift_megatron.reporting.formatting import format_number
from swift_megatron.reporting.html.samples import as_number

# The stylesheet has this many colours, as classes run0, run1, ...
_COLOURS = 10


def colour(index: int) -> str:
    return f"run{index % _COLOURS}"


def run_label(index: int, name: str) -> str:
    return f'<span class="run {colour(index)}"><i></i>{escape(name)}</span>'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="table"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def number(value: Any) -> str:
    return "n/a" if math.isnan(known := as_number(value)) else format_number(known)


def prose(text: str) -> str:
    """Plain text as HTML, with what stands in backticks as code."""
    marked = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
    return re.sub(r"(?<=<code>)--\w+", r'<span class="flag">\g<0></span>', marked)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
