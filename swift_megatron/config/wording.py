"""Pieces of the messages about flags."""

import difflib
import json
import shlex
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence, with its leading space, that offers the nearest known name; empty when none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {prefix}{by_lower_case[nearest[0]]}?" if nearest else ""


def as_typed(value: Any) -> str:
    """A value as a user would type it in a shell."""
    if isinstance(value, list):
        return " ".join(as_typed(item) for item in value)
    if value is None:
        return "none"
    return shlex.quote(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def invalid_value_message(name: str, error: ValidationError) -> str:
    first = error.errors()[0]
    reason = first["msg"].replace("Input should", "it should").replace(" after validation", "")
    return f"--{name} {as_typed(first['input'])} is not valid: {reason[0].lower()}{reason[1:]}."
