"""The machine and its disks. `make install` imports this before any dependency is there."""

import os
import shutil
import zlib
from pathlib import Path


def may_have_gpu() -> bool:
    """Decided without torch, whose import takes seconds."""
    return bool(shutil.which("nvidia-smi")) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """A reader finds the old file or all of the new one."""
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(text)
    draft.replace(path)
