"""Clears the images that rows held as bytes out of the cache, once nothing names them."""

import fcntl
import re
from contextlib import suppress
from pathlib import Path
from typing import IO

from swift_megatron.data.cache.folders import cache_root
from swift_megatron.data.cache.image_files import LISTING_FILE
from swift_megatron.data.images.sources import SPILL_FOLDER

_NAME = re.compile(r"[0-9a-f]{32}\.\w+")
# Open, and so locked, until the process ends: a run decodes its images long after it has prepared them.
_held: dict[Path, IO[bytes]] = {}


def clear_unused_images(*, may_add: bool) -> None:
    """Unless another run may be reading them. With `may_add`, this process keeps others from clearing from now on."""
    root = cache_root().absolute()
    if root in _held or not (may_add or (root / SPILL_FOLDER).is_dir()):
        return
    # A cache that cannot be written is reported by whatever first needs it.
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        path = root / f"{SPILL_FOLDER}.lock"
        with suppress(OSError), path.open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _clear(root)
        if may_add:
            # NFS gives a shared lock only on a file that is open for reading.
            _held[root] = path.open("a+b")
            fcntl.flock(_held[root], fcntl.LOCK_SH)


def _clear(root: Path) -> None:
    named: set[str] = set()
    for listing in root.glob(f"data-v*/*/{LISTING_FILE}"):
        with listing.open(encoding="utf-8", errors="replace") as lines:
            named.update(name for line in lines for name in _NAME.findall(line))
    for file in (root / SPILL_FOLDER).glob("*/*"):
        if _NAME.match(file.name) and file.name not in named:
            file.unlink()
