"""How an output folder names its runs, and a run its checkpoints."""

import re
from pathlib import Path

MERGED = "-merged"


def numbered(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    """The subfolders whose whole name matches, each with the number in the pattern's group, highest first."""
    matches = ((re.fullmatch(pattern, path.name, re.ASCII), path) for path in folder.glob("*") if path.is_dir())
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def versions_in(output: Path) -> list[tuple[int, Path]]:
    return numbered(output, r"v(\d+)-\d+-\d+")


def checkpoints_in(run: Path) -> list[tuple[int, Path]]:
    return numbered(run, r"checkpoint-(\d+)")


def newest_checkpoints(output: Path) -> list[Path]:
    """The checkpoints of the folder's own run, or else of its newest version that has any. The newest comes first."""
    for run in (output, *(path for _, path in versions_in(output))):
        if found := checkpoints_in(run):
            return [path for _, path in found]
    return []
