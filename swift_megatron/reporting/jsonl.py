"""The JSON Lines files of a run: one strict JSON object a line, each with its `step`."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from swift_megatron.utils.system import replacing

LOG_FILE = "logging.jsonl"
COMPLETIONS_FILE = "completions.jsonl"
EVAL_COMPLETIONS_FILE = "eval_completions.jsonl"

# JSON allows these inside a string, but many readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def append_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    lines = [json.dumps(_plain(record), ensure_ascii=False).translate(_LINE_BREAKS) + "\n" for record in records]
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write("".join(lines))


def read_records(path: Path) -> Iterator[dict[str, Any] | None]:
    """Each line's record, or None for a damaged line. A missing file has no lines."""
    if path.exists():
        with path.open("rb") as file:
            yield from (parse_record(line) for line in file if line.strip())


def keep_through(path: Path, last_step: int) -> None:
    """Drop damaged lines and those after `last_step`. A crash leaves either the old file or the new one."""
    if not path.exists():
        return
    with replacing(path) as draft, path.open("rb") as old, draft.open("wb") as new:
        for line in old:
            record = parse_record(line)
            if record is not None and record["step"] <= last_step:
                new.write(line.rstrip() + b"\n")


def parse_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None


def _plain(value: Any) -> Any:
    """`value` in JSON's own types, which have no NaN or infinity: those become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
