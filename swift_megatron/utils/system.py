"""The machine and its disks. `make install` imports this before any dependency is there."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DISK_REMEDY = "Check the folder's free space and permissions."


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


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[Path]:
    """A draft to write, which then takes the file's place in one step. Concurrent writers each give their name."""
    draft = path.with_name(f".{path.name}{writer}.partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def os_errors_as(kind: type[Exception], problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"{problem}: {error}. {remedy}") from error
