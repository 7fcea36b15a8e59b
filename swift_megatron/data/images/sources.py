"""The ways in which a row gives an image, each brought to a file's bytes."""

import base64
import binascii
import hashlib
import http.client
import os
import re
import stat
import time
import urllib.parse
import urllib.request
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swift_megatron.data.cache.folders import CACHE_REMEDY, cache_root
from swift_megatron.data.formats.media import SOURCE_KEYS
from swift_megatron.data.formats.turns import BadRow, MisfitRow, shown
from swift_megatron.errors import DataError
from swift_megatron.utils.system import os_errors_as

MAX_FILE_BYTES = 256 << 20
MAX_FETCHED_BYTES, FETCH_SECONDS = 32 << 20, 30
ROOT_VARIABLE = "ROOT_IMAGE_DIR"
SPILL_FOLDER = "images-v1"
# How the base64 of JPEG, PNG, GIF, WebP, BMP, TIFF and AVIF starts. A file's name has a dot, or is shorter.
BASE64_IMAGE = re.compile(r"(/9j/|iVBOR|R0lGO|UklGR|Qk[0-3]|SUkq|TU0A|AAAA)[\w+/=\s-]{40,}", re.ASCII)
# A file's size and time of change, or None if it is missing.
Stamp = tuple[int, int] | None


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def locate(given: Any, beside: Path | None, seen: dict[str, Stamp], *, fetches: bool) -> str | bytes:
    """A file's absolute path, or its bytes. Each path that is tried is added to `seen`."""
    if isinstance(given, Mapping):
        # `datasets` keeps the name that a file once had beside its bytes.
        key = next((key for key in ("bytes", *SOURCE_KEYS) if given.get(key) not in (None, "", b"")), None)
        if key is None:
            raise BadRow("an image has neither `bytes` nor a `path`", shown(list(given)))
        if key in ("bytes", "base64", "data") and isinstance(given[key], str) and given[key][:5] != "data:":
            return _from_base64(given[key])
        return locate(given[key], beside, seen, fetches=fetches)
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if any(kind.__module__ == "PIL.Image" for kind in type(given).__mro__):
        from swift_megatron.data.images.decoding import as_png

        return as_png(given)
    if not isinstance(given, str | os.PathLike) or not (text := str(given).strip()):
        raise BadRow("an image is not a path, bytes, base64 or a data URL", shown(given))
    start = text[:8].lower()
    if start.startswith("data:"):
        return _from_base64(text.partition(",")[2])
    if start.startswith(("http://", "https://")):
        if not fetches:
            raise MisfitRow("an image is a URL", shown(text), "Download the images, or pass --fetch_image_urls true")
        return _fetch(text)
    if BASE64_IMAGE.fullmatch(text) and stamp_of(text) is None:
        return _from_base64(text)
    if start.startswith("file://"):
        text = urllib.parse.unquote(text[len("file://") :])
    return _find(text, beside, seen)


def read_file(path: str) -> bytes:
    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise BadRow(f"an image's file is over the limit of {MAX_FILE_BYTES >> 20} MiB", path)
        return Path(path).read_bytes()
    except OSError as error:
        raise BadRow("an image's file cannot be read", f"{path}, {error.strerror}") from None


def spill(content: bytes, suffix: str) -> str:
    """The path of a file in the cache that holds these bytes, once for all rows and runs."""
    name = hashlib.sha256(content).hexdigest()[:32]
    path = cache_root().absolute() / SPILL_FOLDER / name[:2] / f"{name}.{suffix}"
    with os_errors_as(DataError, f"{path.parent}: an image cannot be stored", CACHE_REMEDY):
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
            try:
                partial.write_bytes(content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return str(path)


def _find(name: str, beside: Path | None, seen: dict[str, Stamp]) -> str:
    root = os.environ.get(ROOT_VARIABLE)
    groups = [[os.path.expanduser(root)]] if root else []
    groups.append([".", *([str(beside)] if beside else [])])
    # A table that was made on Windows has backslashes.
    for spelling in dict.fromkeys([name, name.replace("\\", "/")]):
        for folders in groups:
            paths = (str(Path(folder, os.path.expanduser(spelling)).absolute()) for folder in folders)
            stamps = {path: stamp_of(path) for path in paths}
            seen.update(stamps)
            found = [path for path, stamp in stamps.items() if stamp]
            if found[1:] and not os.path.samefile(*found) and read_file(found[0]) != read_file(found[1]):
                reason = f"an image's path fits two files; set {ROOT_VARIABLE} to the folder that is meant"
                raise BadRow(reason, " and ".join(found))
            if found:
                return found[-1]
    where = "" if os.path.isabs(name) else ", both here and beside the data file" if beside else ""
    raise BadRow(f"an image's file is missing{where}", repr(name[:200]))


def _from_base64(text: str) -> bytes:
    letters = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise BadRow("an image is not valid base64", shown(text)) from None


def _fetch(url: str) -> bytes:
    # urllib's default opener would also follow a redirect to FTP.
    opener = urllib.request.OpenerDirector()
    for kind in ("Proxy", "Unknown", "HTTP", "HTTPS", "HTTPRedirect", "HTTPDefaultError"):
        opener.add_handler(getattr(urllib.request, f"{kind}Handler")())
    opener.add_handler(urllib.request.HTTPErrorProcessor())
    content, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    try:
        with opener.open(urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=FETCH_SECONDS) as response:
            while chunk := response.read1(1 << 16):
                content += chunk
                if len(content) > MAX_FETCHED_BYTES:
                    raise BadRow(f"an image's URL gives more than {MAX_FETCHED_BYTES >> 20} MiB", shown(url))
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes over {FETCH_SECONDS} s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BadRow("an image's URL cannot be fetched", f"{shown(url)}, {str(error)[:100]}") from None
    return bytes(content)
