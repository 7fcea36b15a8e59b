"""What an adapter records of its training: the base model that it belongs to, and the run's dtype."""

import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from swift_megatron.checkpoint.saved_run import STATE_FILE
from swift_megatron.errors import CheckpointError
from swift_megatron.models.files.description import write_json
from swift_megatron.models.files.manifest import Manifest
from swift_megatron.models.source import ModelSource

# An exported adapter has no run state, and keeps this part of it.
ORIGIN_FILE = "origin.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class AdapterOrigin:
    """`base` is the fingerprint of `model` without any adapter and under the run's rope, where it is known."""

    model: str
    dtype: str
    base: str | None
    rope_scaling: str | None = None
    max_model_len: int | None = None

    @classmethod
    def read(cls, folder: Path) -> "AdapterOrigin | None":
        """None for an adapter that another program trained."""
        manifest = Manifest.find(folder)
        name = next((name for name in (STATE_FILE, ORIGIN_FILE) if manifest and name in manifest.files), None)
        # A run's state is large, so people leave it out when they pass an adapter on.
        if manifest is None or name is None or not (folder / name).exists():
            return None
        manifest.check_contents([name])
        stored = json.loads((folder / name).read_bytes())
        if stored.get("version", FORMAT_VERSION) > FORMAT_VERSION:
            raise CheckpointError(f"{folder / name} has format version {stored['version']}. Upgrade swift_megatron.")
        origin = stored["origin"]
        # The first release took one fingerprint, of the base together with any starting adapter.
        base = origin["base"] if "base" in origin else None if origin["adapter"] else origin["models"]["base"]
        flags = stored.get("flags", origin)
        return cls(origin["model"], origin["dtype"], base, flags.get("rope_scaling"), flags.get("max_model_len"))

    def write(self, folder: Path) -> None:
        write_json(folder / ORIGIN_FILE, {"version": FORMAT_VERSION, "origin": asdict(self)})

    def mismatch(self, source: ModelSource) -> str | None:
        """How `source`, which has this adapter, differs from what the adapter was trained on."""
        if self.base in (None, source.with_adapter(None).fingerprint()):
            return None
        trained = f"The adapter was trained on {self.model}"
        if self.rope_scaling:
            flags = ["--rope_scaling", self.rope_scaling]
            flags += ["--max_model_len", str(self.max_model_len)] if self.max_model_len else []
            return f"{trained} with {shlex.join(flags)}, and here the rope, the config or the weights differ."
        if source.lasting_name == self.model:
            return f"The weights or config of {self.model} have changed since the adapter was trained on them."
        return f"{trained}, and {source.name} has other weights or another config."
