"""`manifest.json`: a checkpoint's format version, and the size and checksum of each of its files."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from swift_megatron.errors import CheckpointError
from swift_megatron.utils.system import checksum, sync

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
_FORMAT = "swift_megatron checkpoint"
_REMEDY = "Restore it from a copy, or use an earlier checkpoint."

# A file's path within the checkpoint -> its bytes and its CRC-32.
Listing = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Manifest:
    folder: Path
    files: Listing

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != _FORMAT:
                raise ValueError("another program wrote it")
            if stored["version"] > FORMAT_VERSION:
                raise NewerFormatError(
                    f"{folder} has checkpoint format version {stored['version']}, and this release reads up to "
                    f"version {FORMAT_VERSION}. Upgrade swift_megatron."
                )
            return cls(folder, {name: (file["bytes"], file["crc32"]) for name, file in stored["files"].items()})
        except FileNotFoundError:
            raise CheckpointError(f"{path} is missing, so this is no complete checkpoint. {_REMEDY}") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{path} cannot be read ({error}). {_REMEDY}") from None

    @classmethod
    def find(cls, folder: Path) -> "Manifest | None":
        """None for a model that has no manifest, or has another program's file of that name."""
        path = folder / MANIFEST_FILE
        ours = path.is_file() and ((folder / "megatron").is_dir() or _FORMAT.encode() in path.read_bytes())
        return cls.read(folder) if ours else None

    def write(self) -> None:
        files = {name: {"bytes": size, "crc32": crc} for name, (size, crc) in sorted(self.files.items())}
        path = self.folder / MANIFEST_FILE
        path.write_text(json.dumps({"format": _FORMAT, "version": FORMAT_VERSION, "files": files}, indent=1))
        sync(path)

    def check_sizes(self, names: Iterable[str]) -> None:
        for name in names:
            path, size = self.folder / name, self.files[name][0]
            if not path.is_file():
                raise CheckpointError(f"{path} is missing. {_REMEDY}")
            if (found := path.stat().st_size) != size:
                raise CheckpointError(f"{path} has {found} bytes, but {size} were written. {_remedy(name)}")

    def check_contents(self, names: Iterable[str]) -> None:
        for name in names:
            self.check_sizes([name])
            if checksum(self.folder / name) != self.files[name][1]:
                raise CheckpointError(f"{self.folder / name} has changed since it was written. {_remedy(name)}")


class NewerFormatError(CheckpointError):
    """Not damage: an older checkpoint must not take its place."""


def _remedy(name: str) -> str:
    deliberate = f" If you changed it on purpose, delete {MANIFEST_FILE} to use the folder as a model."
    return _REMEDY + deliberate * name.endswith(".safetensors")


def list_files(folder: Path, paths: Iterable[Path]) -> Listing:
    return {path.relative_to(folder).as_posix(): (path.stat().st_size, checksum(path)) for path in paths}
