"""What became of each model type, and the table of it in a Markdown page."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from swift_megatron.errors import ConfigError
from swift_megatron.utils.system import DISK_REMEDY, os_errors_as, replacing

KINDS = ("first-class", "hosted", "refused", "wrong")
START, END = "<!-- types:start -->", "<!-- types:end -->"


@dataclass(frozen=True)
class Outcome:
    """Attributes:
    kind: One of `KINDS`.
    detail: The way in which a hosted type runs, or the cause of a refusal or of a fault.
    """

    model_type: str
    kind: str
    detail: str
    logprob_error: float = 0.0
    gradient_error: float = 0.0

    def __str__(self) -> str:
        kind = self.kind.upper() if self.kind == "wrong" else self.kind
        return f"{self.model_type:<28}{kind}{': ' if self.detail else ''}{self.detail}"


def totals(outcomes: Sequence[Outcome], version: str) -> str:
    count = Counter(each.kind for each in outcomes)
    return (
        f"Of {len(outcomes)} types in transformers {version}, {count['first-class'] + count['hosted']} train and equal "
        f"transformers ({count['first-class']} first-class, {count['hosted']} hosted), {count['refused']} are refused "
        f"and {count['wrong']} are wrong.\nAmong those that train, the largest error is "
        f"{max(each.logprob_error for each in outcomes):.1e} in a log-prob and "
        f"{max(each.gradient_error for each in outcomes):.1e} of a gradient's norm."
    )


def table(outcomes: Sequence[Outcome]) -> str:
    """A row for each outcome, with the types that have it."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in outcomes:
        detail = each.detail.replace(f" {each.model_type} ", " ").replace("|", "/")
        groups[each.kind, detail].append(f"`{each.model_type}`")
    rows = sorted(groups.items(), key=lambda row: (KINDS.index(row[0][0]), -len(row[1]), row[0][1]))
    lines = [f"| {kind.capitalize()}{detail and ': '}{detail} | {', '.join(types)} |" for (kind, detail), types in rows]
    return "\n".join(["| Outcome | `model_type` |", "|---|---|", *lines])


def around_table(page: Path) -> tuple[str, str]:
    """The page's text before its table, and after it."""
    with os_errors_as(ConfigError, f"--write {page} cannot be read", "Give a Markdown page."):
        before, _, rest = page.read_text(errors="surrogateescape").partition(START)
    if END not in rest:
        raise ConfigError(f"--write {page} has no place for the table. Add the lines {START} and {END} to it.")
    return before + START, END + rest.partition(END)[2]


def write_table(page: Path, text: str) -> None:
    before, after = around_table(page)
    with os_errors_as(ConfigError, f"--write {page} cannot be written", DISK_REMEDY), replacing(page) as draft:
        draft.write_text(f"{before}\n{text}\n{after}", errors="surrogateescape")
