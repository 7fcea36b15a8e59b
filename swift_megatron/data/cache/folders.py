"""Folders of prepared data, built once for all the ranks of a machine and visible only when complete."""

import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from swift_megatron.data.cache.store import SAMPLES_FILE
from swift_megatron.errors import DataError
from swift_megatron.utils.system import checksum, os_errors_as, sync

FORMAT_VERSION = 2
CACHE_REMEDY = "Free some space, or set SWIFT_MEGATRON_CACHE to a folder that can be written."
_MANIFEST = "manifest.json"


def cache_root() -> Path:
    return Path(os.environ.get("SWIFT_MEGATRON_CACHE") or "~/.cache/swift_megatron").expanduser()


@contextmanager
def cached_folder(
    key: str, build: Callable[[Path], None], *, keep: bool, is_current: Callable[[Path], bool] = lambda _: True
) -> Iterator[Path]:
    """The folder for `key`, which `build` fills unless a current one is there. Open its files inside the block.

    Without `keep` the folder belongs to this launch alone, and a later launch clears it once nobody reads it.
    """
    root = cache_root() / f"data-v{FORMAT_VERSION}"
    launch = hashlib.sha256((os.environ.get("SWIFT_MEGATRON_LAUNCH_ID") or uuid.uuid4().hex).encode()).hexdigest()[:16]
    folder = root / (key if keep else f"{key}.{launch}")
    partial = root / f"{key}.partial"
    with os_errors_as(DataError, f"{root}: the prepared data cannot be stored", CACHE_REMEDY):
        (root / "locks").mkdir(parents=True, exist_ok=True)
        _clear_leftovers(root, launch)
        with _locked(_lock_file(root, key)):
            if not _is_whole(folder, check_contents=keep) or (keep and not is_current(folder)):
                try:
                    shutil.rmtree(partial, ignore_errors=True)
                    partial.mkdir()
                    build(partial)
                    _seal(partial)
                    shutil.rmtree(folder, ignore_errors=True)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
            yield folder


def _lock_file(root: Path, key: str) -> Path:
    """Lock files can never be deleted safely, so keys share a fixed number of them."""
    return root / "locks" / key[:2]


@contextmanager
def _locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def _clear_leftovers(root: Path, launch: str) -> None:
    for folder in root.glob("*.*"):
        if folder.suffix != f".{launch}":
            # Either lock is taken if another run is writing or reading this folder.
            with (
                suppress(OSError),
                _locked(_lock_file(root, folder.name), wait=False),
                _locked(folder / SAMPLES_FILE, wait=False),
            ):
                shutil.rmtree(folder)


def _seal(folder: Path) -> None:
    listing = {file.name: [file.stat().st_size, checksum(file)] for file in folder.iterdir()}
    for name in listing:
        sync(folder / name)
    (folder / _MANIFEST).write_text(json.dumps(listing))


def _is_whole(folder: Path, *, check_contents: bool) -> bool:
    """A folder that this launch has just written needs no second reading by each of its ranks."""
    try:
        listing = json.loads((folder / _MANIFEST).read_text())
        return SAMPLES_FILE in listing and all(
            (folder / name).stat().st_size == size and (not check_contents or checksum(folder / name) == crc)
            for name, (size, crc) in listing.items()
        )
    except (OSError, ValueError, TypeError, AttributeError):
        return False
