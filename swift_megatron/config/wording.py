"""Parts of the messages about flags."""

import difflib
import json
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import ValidationError

from swift_megatron.config import compat

# Names of flags share so many words that a looser match is more often wrong than right.
_FLAG_LIKENESS = 0.8


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence, with its leading space, that offers the nearest known name; empty when none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {prefix}{by_lower_case[nearest[0]]}?" if nearest else ""


def unknown_flag_message(name: str, known: Iterable[str]) -> str:
    if name in compat.TRL_NAMES:
        return f"--{name} is a flag of TRL. The nearest here is --{compat.TRL_NAMES[name]}."
    if name in compat.TRL_ADVICE:
        return f"--{name} is a flag of TRL. {compat.TRL_ADVICE[name]}."
    return f"--{name} is not a flag.{nearest_flag(name, known) or ' See --help for the list.'}"


def nearest_flag(name: str, known: Iterable[str]) -> str:
    """Like `did_you_mean`, among the flags that are a slip away, or that hold all of the name's words."""
    name = name.lower()

    def is_near(flag: str) -> bool:
        alike = difflib.SequenceMatcher(None, name, flag.lower()).ratio() >= _FLAG_LIKENESS
        return alike or sorted(name) == sorted(flag) or set(name.split("_")) <= set(flag.lower().split("_"))

    return did_you_mean(name, filter(is_near, known), "--")


def unknown_metric_message(given: str, known: Sequence[str]) -> str:
    nearest = did_you_mean(given.removeprefix("eval_"), known)
    return f"--metric_for_best_model {given} is not evaluated.{nearest} Choose from {', '.join(known)}."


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
