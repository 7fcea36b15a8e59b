"""Everything needed to load one model, found and checked before any weight is read."""

import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch

from swift_megatron.models.adapter import Adapter, endings_matching
from swift_megatron.models.architecture import Architecture
from swift_megatron.models.source import find_model
from swift_megatron.models.tensor_files import TensorFiles

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Recipe:
    """A model's files, and the architecture to build, which may differ from theirs in head, tying and vocabulary."""

    name: str
    files: TensorFiles
    architecture: Architecture
    adapter: Adapter | None = None

    @classmethod
    def find(cls, name: str, flag: str, *, trust_remote_code: bool = False) -> "Recipe":
        # The config comes first, so that an unsupported model is refused before its weights download.
        architecture = Architecture.read(
            find_model(name, flag, weights=False), flag, trust_remote_code=trust_remote_code
        )
        files = TensorFiles(find_model(name, flag))
        recipe = cls(name, files, architecture)
        both_stored = {EMBEDDING, HEAD} <= files.shapes.keys()
        if architecture.tied and both_stored and not torch.equal(files.read(EMBEDDING), files.read(HEAD)):
            return recipe.changed(tied=False)
        return recipe

    @property
    def folder(self) -> Path:
        return self.files.folder

    def changed(self, **changes: object) -> "Recipe":
        """The same files in an architecture with `changes`."""
        return dataclasses.replace(self, architecture=dataclasses.replace(self.architecture, **changes))  # type: ignore[arg-type]

    def with_scalar_head(self) -> "Recipe":
        return self.changed(head="scalar", tied=False)

    def with_adapter(self, adapter: Adapter | None) -> "Recipe":
        recipe = dataclasses.replace(self, adapter=adapter)
        if adapter is None:
            return recipe
        ends = ("model.embed_tokens", "embedding.word_embeddings", "lm_head", "output_layer")
        # As in PEFT, training one end of a tied model leaves the other end as it was.
        parted = endings_matching(adapter.modules_to_save, *ends) or adapter.targets_matching(*ends[2:])
        return recipe.changed(tied=False) if parted else recipe

    def fingerprint(self) -> str:
        """A digest of every weight and of the options that give them meaning, wherever the files lie."""
        paths = [*self.files.paths, self.folder / "config.json"]
        if self.adapter and self.adapter.folder:
            paths += [self.adapter.folder / name for name in ("adapter_model.safetensors", "adapter_config.json")]
        digest = hashlib.sha256(f"{self.architecture.vocab_size} {self.architecture.layers}".encode())
        for path in paths:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()
